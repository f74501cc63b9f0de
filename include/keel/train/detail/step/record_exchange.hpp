#pragma once

#include <cstddef>
#include <cstdint>

#include <keel/comm/detail/process_group.hpp>
#include <keel/core/detail/step_record.hpp>
#include <keel/core/number.hpp>

namespace keel::detail {

/// A back-end task that adds one loss to a record.
struct AddLoss {
  LossRecord* record;
  Number loss;
  Number weight;
  std::int64_t samples;
  std::int64_t batch;

  KEEL_HD void once() const { record->add(loss.read(), weight.read(), samples, batch); }
  KEEL_HD static void each(std::int64_t /*index*/) {}
};

/// This rank's record of the step, and the one collective that turns it into everyone's.
template <Backend B>
class RecordExchange {
 public:
  static std::size_t bytes(int world, std::int32_t scales) {
    return sizeof(Records) + static_cast<std::size_t>(world + 1) * MergeTask::record_bytes(scales);
  }

  /// The record has room for the counts of so many `scales`.
  explicit RecordExchange(ProcessGroup<B>& comm, std::int32_t scales = 0)
      : comm_(comm),
        scales_(scales),
        memory_(comm.main(), bytes(comm.world(), scales), Lifetime::state) {
    comm.main().zero(memory_.data(), memory_.bytes());
  }

  [[nodiscard]] StepRecord* own() const { return reinterpret_cast<StepRecord*>(records() + 1); }
  [[nodiscard]] CastCounts* own_counts() const { return reinterpret_cast<CastCounts*>(own() + 1); }
  [[nodiscard]] LossRecord* evaluation() const { return &records()->evaluation; }

  void add_loss(LossRecord* record, Number loss, Number weight, std::int64_t samples,
                std::int64_t batch) const {
    comm_.main().decide(AddLoss{record, loss, weight, samples, batch}, 0);
  }

  /// Queues the exchange after all work on both queues, and starts an empty record. All ranks'
  /// counts are summed into `counts`.
  [[nodiscard]] MergedRecord const* exchange(CastCounts* counts = nullptr) const {
    auto const phase = comm_.main().phase("keel exchange");
    auto* const all = reinterpret_cast<StepRecord*>(own_counts() + scales_);
    std::size_t const each = MergeTask::record_bytes(scales_);
    comm_.follow();
    comm_.all_gather(own(), all, static_cast<std::int64_t>(each));
    comm_.join();
    comm_.main().zero(own(), each);
    comm_.main().decide(MergeTask{all, comm_.world(), &records()->merged, scales_, counts},
                        MergeTask::parts + scales_);
    return &records()->merged;
  }

 private:
  struct Records {
    MergedRecord merged;
    LossRecord evaluation;
  };

  [[nodiscard]] Records* records() const { return static_cast<Records*>(memory_.data()); }

  ProcessGroup<B>& comm_;
  std::int32_t scales_;
  Buffer<B> memory_;
};

}  // namespace keel::detail
