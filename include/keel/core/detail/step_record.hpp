#pragma once

#include <cstddef>
#include <cstdint>

#include <keel/core/cause.hpp>
#include <keel/core/detail/record.hpp>
#include <keel/core/scaling.hpp>

namespace keel::detail {

/// A weighted mean of losses that no order of its terms can change. All-zero bytes are empty.
struct LossRecord {
  ExactSum sum;
  ExactSum weight;
  std::uint64_t tokens;  ///< The weights, each rounded up.
  std::uint64_t samples;
  std::uint64_t worst;  ///< 0 while every loss is finite; 1 after an infinity; 2 after a NaN.
  Leader highest;       ///< Losses that are not finite lead, and are equal.

  /// A loss with no weight is left out, whatever it is.
  KEEL_HD void add(double loss, double loss_weight, std::int64_t loss_samples, std::int64_t batch) {
    samples += static_cast<std::uint64_t>(loss_samples);
    if (loss_weight == 0) return;
    weight.add(loss_weight);
    auto const whole = static_cast<std::uint64_t>(loss_weight);
    tokens += whole + (static_cast<double>(whole) < loss_weight ? 1 : 0);
    // Past a float's range a loss counts as infinite, which keeps the sum within its own.
    std::uint64_t const magnitude = opaque(bit_cast<std::uint64_t>(loss)) << 1;
    if (magnitude < std::uint64_t{1023 + 128} << 53) {
      sum.add(loss * loss_weight);
      // The bits of a float, turned so that they sort as its value does.
      auto const bits = bit_cast<std::uint32_t>(static_cast<float>(loss));
      highest.offer(loss < 0 ? ~bits : bits | ~magnitude_mask, batch);
    } else {
      highest.offer(~0U, batch);
      worst = greatest<std::uint64_t>(worst, is_nan(loss) ? 2 : 1);
    }
  }

  KEEL_HD void merge(LossRecord const& other) {
    sum.merge(other.sum);
    weight.merge(other.weight);
    tokens += other.tokens;
    samples += other.samples;
    worst = greatest(worst, other.worst);
    highest.word = greatest(highest.word, other.highest.word);
  }

  [[nodiscard]] KEEL_HD double mean() const {
    if (worst != 0) return non_finite_double(worst == 2);
    return tokens > 0 ? sum.value() / weight.value() : 0;
  }
};

/// A probe's name, which travels by value so that every rank can tell it.
struct ProbeName {
  static constexpr int longest = 255;

  char text[longest + 1];
};

/// The first probe of a step that was not finite. All-zero bytes are none.
struct ProbeFault {
  Fault batch;  ///< The micro-batch, as its position.
  std::int64_t index;
  std::int64_t scaled;  ///< 1 if its values carry the loss scale.
  ProbeName name;
};

/// What went wrong with a tensor's casts, packed so that the largest word is the gravest finding
/// and zero is none.
struct CastFinding {
  std::uint64_t word;

  /// `cause` is one of fp8's.
  KEEL_HD static CastFinding of(Cause cause, double share, std::int32_t scale) {
    auto const gravity =
        1U + static_cast<unsigned>(Cause::fp8_underflow) - static_cast<unsigned>(cause);
    Leader leader{};
    leader.offer(gravity << 29 | magnitude_bits(static_cast<float>(share)) >> 2, scale);
    return {leader.word};
  }

  [[nodiscard]] KEEL_HD Cause cause() const {
    if (word == 0) return Cause::none;
    return static_cast<Cause>(1U + static_cast<unsigned>(Cause::fp8_underflow) - (word >> 61));
  }
  [[nodiscard]] KEEL_HD double share() const {
    return magnitude_value(Leader{word}.key() << 3 >> 1);
  }
  [[nodiscard]] KEEL_HD std::int32_t scale() const {
    return static_cast<std::int32_t>(Leader{word}.batch());
  }
};

/// All that a rank tells the others in a step. In an engine, a `CastCounts` for each delayed scale
/// follows it.
struct StepRecord {
  GradRecord grads;
  LossRecord loss;
  ElementSummary last_update;  ///< So that no rank stops alone over a result that only it saw.
  ElementSummary replica;      ///< Its `checksum` is of the weights that every rank holds, or 0.
  ElementSummary pieces;  ///< Of the micro-batches' own gradients: the peak and the first fault.
  ProbeFault probe;
  Fault abandoned;  ///< The first micro-batch whose pass failed.
  std::uint64_t stop;
  std::uint64_t decay;  ///< Not 0 if `start_decay` has just been called.
  CastFinding casts;    ///< From an optimizer, whose scales are its own.
};

/// All ranks' records as one, and the lowest rank behind each finding, or -1.
struct MergedRecord {
  StepRecord total;
  std::int32_t fault_rank;
  std::int32_t peak_rank;
  std::int32_t rejected_rank;
  std::int32_t drifted_rank;
  std::int32_t probe_rank;
  std::int32_t cast_rank;
  std::int32_t world;
};

/// A back-end task that merges gathered records, one independent part in each call of `each`.
/// Each of the `scales` is a further part.
struct MergeTask {
  static constexpr int parts = GradRecord::parts + 2;

  StepRecord const* records;
  std::int32_t world;
  MergedRecord* merged;
  std::int32_t scales = 0;
  CastCounts* counts = nullptr;  ///< Where their sums go.

  KEEL_HD static constexpr std::size_t record_bytes(std::int32_t scales) {
    return sizeof(StepRecord) + static_cast<std::size_t>(scales) * sizeof(CastCounts);
  }

  KEEL_HD void once() const { *merged = {{}, -1, -1, -1, -1, -1, -1, world}; }

  KEEL_HD void each(std::int64_t part) const {
    if (part >= parts) return merge_counts(part - parts);
    for (std::int32_t rank = 0; rank < world; ++rank) {
      if (part < GradRecord::parts) {
        merged->total.grads.merge_part(record_of(rank).grads, static_cast<int>(part));
      } else if (part == GradRecord::parts) {
        merged->total.loss.merge(record_of(rank).loss);
      } else {
        note(rank);
      }
    }
  }

 private:
  [[nodiscard]] KEEL_HD StepRecord const& record_of(std::int32_t rank) const {
    return *reinterpret_cast<StepRecord const*>(reinterpret_cast<char const*>(records) +
                                                static_cast<std::size_t>(rank) *
                                                    record_bytes(scales));
  }

  KEEL_HD void merge_counts(std::int64_t scale) const {
    CastCounts total{};
    for (std::int32_t rank = 0; rank < world; ++rank)
      total.merge(reinterpret_cast<CastCounts const*>(&record_of(rank) + 1)[scale]);
    counts[scale] = total;
  }

  KEEL_HD void note(std::int32_t rank) const {
    StepRecord const& record = record_of(rank);
    auto const leader = [&](std::int32_t& best, auto key) {
      if (key(record) > (best < 0 ? 0 : key(record_of(best)))) best = rank;
    };
    leader(merged->fault_rank, [](StepRecord const& r) { return r.grads.first_fault.word; });
    leader(merged->peak_rank, [](StepRecord const& r) { return r.grads.peak(); });
    leader(merged->rejected_rank,
           [](StepRecord const& r) { return r.last_update.first_rejected.word; });
    leader(merged->probe_rank, [](StepRecord const& r) { return r.probe.batch.word; });
    if (merged->probe_rank == rank) merged->total.probe = record.probe;
    leader(merged->cast_rank, [](StepRecord const& r) { return r.casts.word; });
    if (merged->cast_rank == rank) merged->total.casts = record.casts;
    if (merged->drifted_rank < 0 && record.replica.checksum != record_of(0).replica.checksum) {
      merged->drifted_rank = rank;
    }
    merged->total.last_update.merge(record.last_update);
    merged->total.pieces.merge(record.pieces);
    merged->total.abandoned.word = greatest(merged->total.abandoned.word, record.abandoned.word);
    merged->total.stop |= record.stop;
    merged->total.decay |= record.decay;
  }
};

}  // namespace keel::detail
