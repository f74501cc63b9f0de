#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <keel/comm/detail/process_group.hpp>
#include <keel/core/meeting.hpp>
#include <keel/train/detail/local/meeting_layout.hpp>
#include <keel/train/detail/step/norms.hpp>

namespace keel::detail {

/// What all ranks learn at a meeting.
struct Minutes {
  Meeting meeting;
  bool stop = false;
  std::optional<Progress> failure;  ///< What ends the run, if anything does.
  int failed_rank = -1;             ///< Where that happened, if on one rank.
};

/// Brings together ranks that each take steps of their own. It is an interface so that only an
/// engine with `LocalSteps` compiles the kernels.
class Meetings : public StepObserver {
 public:
  using StepObserver::StepObserver;

  /// Collective, after step number `attempts`. Waits.
  virtual Minutes hold(std::int64_t attempts, bool stop, std::vector<bool> const& has_gradient) = 0;

  /// Must follow any change that all ranks make to their weights at a meeting. So the weights that
  /// the next one starts from need not be saved.
  virtual void anchor() const = 0;

  /// The outer momentum of one of the step's segments, or null if there is none.
  [[nodiscard]] virtual float* momentum(Segment const& segment) const = 0;

  /// Since the last meeting. While it is 0, all ranks have the same weights.
  [[nodiscard]] std::int64_t steps() const { return steps_; }

 protected:
  std::int64_t steps_ = 0;
};

/// Adds to the counts that a schedule may follow, where they are known.
KEEL_HD inline void add_to_totals(Outcome& outcome, std::int64_t samples, std::int64_t tokens) {
  if (outcome.total_samples >= 0) outcome.total_samples += samples;
  if (outcome.total_tokens >= 0) outcome.total_tokens += tokens;
}

/// A back-end task that counts the last step, so that the host need not wait for it.
struct CountStep {
  Progress* progress;
  LocalTally* tally;
  std::int64_t peers;  ///< Until they meet, each is taken to have done as much.

  KEEL_HD void once() const {
    Outcome& last = progress->outcome;
    // A step behind a fatal one leaves that one's outcome.
    if (!last.updated || last.attempts == tally->last_step) return;
    tally->last_step = last.attempts;
    tally->updates += 1;
    tally->samples += last.samples;
    tally->tokens += last.tokens;
    tally->weight += last.weight;
    tally->weighted_loss += last.weight * last.loss;
    add_to_totals(last, peers * last.samples, peers * last.tokens);
  }
  KEEL_HD static void each(std::int64_t /*index*/) {}
};

template <Backend B, StatePolicy State, Element T>
class MeetingsOn final : public Meetings {
 public:
  MeetingsOn(ProcessGroup<B>& comm, Step& local, LocalSteps const& plan, RngSeed source)
      : Meetings(local),
        comm_(comm),
        device_(comm.main()),
        local_(local),
        plan_(plan),
        source_(source),
        memory_(device_,
                MeetingLayout::bytes(plan, local.tensors(), local.segments(), comm.world()),
                Lifetime::state) {
    device_.zero(memory_.data(), memory_.bytes());
    Arena arena(memory_.data());
    arrays_ = {arena, plan, local.tensors(), local.segments(), comm.world()};
    anchor();
  }
  MeetingsOn(MeetingsOn const&) = delete;
  MeetingsOn& operator=(MeetingsOn const&) = delete;
  ~MeetingsOn() override { comm_.abandon(); }

  void anchor() const override {
    device_.elementwise(rows(), CopyPrecise<State, T>{arrays_.outer.anchor, false}, nullptr);
    device_.zero(arrays_.tally, sizeof(LocalTally));
  }

  void before_verdict(Number /*loss*/, SharedFacts const* /*facts*/) override { ++steps_; }

  void after_update() override {
    device_.decide(CountStep{local_.layout().progress, arrays_.tally, comm_.world() - 1}, 0);
  }

  [[nodiscard]] float* momentum(Segment const& segment) const override {
    float* const all = arrays_.outer.momentum;
    return all != nullptr ? all + segment.first_element : nullptr;
  }

  Minutes hold(std::int64_t attempts, bool stop, std::vector<bool> const& has_gradient) override {
    auto const phase = device_.phase("keel meeting");
    Progress own = local_.progress();
    if (!own.outcome.fatal) own.settle();
    GradRecord const change = measure_change();
    std::vector<Attendance> const ranks = comm_.host_all_gather(
        Attendance{fetch(device_, arrays_.tally), !change.first_fault, own.outcome.fatal, stop,
                   own.decay_asked, own.outcome.decay_start});

    Minutes minutes;
    minutes.meeting = tally_up(ranks, attempts);
    catch_up(ranks, attempts);
    minutes.stop = std::ranges::any_of(ranks, &Attendance::stop);
    ElementSummary const rejected = merge(ranks, has_gradient, minutes.meeting);
    if (auto const fatal = std::ranges::find_if(ranks, &Attendance::fatal); fatal != ranks.end()) {
      minutes.failed_rank = static_cast<int>(fatal - ranks.begin());
      minutes.failure = progress_of(minutes.failed_rank, own);
    } else if (minutes.meeting.left_out.size() == ranks.size()) {
      minutes.failed_rank = 0;
      minutes.failure = progress_of(0, blamed(own, Cause::corrupt_weights, faults_in(change)));
    } else if (rejected.rejected > 0) {
      minutes.failure = progress_of(0, blamed(own, Cause::non_finite_update, rejected));
    }
    steps_ = 0;
    anchor();
    return minutes;
  }

 private:
  /// All that a rank tells the others before the weights travel.
  struct Attendance {
    LocalTally tally;
    bool finite;
    bool fatal;
    bool stop;
    bool decay_asked;
    std::int64_t decay_start;
  };

  [[nodiscard]] Table<Segment> const& rows() const { return local_.layout().segments.table; }

  static std::size_t bytes_of(std::int64_t floats) {
    return static_cast<std::size_t>(floats) * sizeof(float);
  }

  /// Puts the true totals in place of the guesses, and takes the earliest start of a decay. The
  /// steps behind a fatal one have done nothing, but their samples are gone, so from now on they
  /// count as skipped.
  void catch_up(std::span<Attendance const> ranks, std::int64_t attempts) const {
    Progress run = local_.progress();
    run.outcome.skips += attempts - std::exchange(run.outcome.attempts, attempts);
    LocalTally const& own = ranks[static_cast<std::size_t>(comm_.rank())].tally;
    std::int64_t& start = run.outcome.decay_start;
    for (Attendance const& rank : ranks) {
      add_to_totals(run.outcome, rank.tally.samples - own.samples, rank.tally.tokens - own.tokens);
      run.decay_asked = run.decay_asked || rank.decay_asked;
      if (rank.decay_start >= 0 && (start < 0 || rank.decay_start < start))
        start = rank.decay_start;
    }
    device_.upload(local_.layout().progress, &run, sizeof run);
  }

  [[nodiscard]] GradRecord measure(float const* values) const {
    device_.zero(arrays_.record, sizeof(GradRecord));
    device_.template stats<float>(table_of(segment_to_measure(values, arrays_.elements)), nullptr,
                                  arrays_.record);
    return fetch(device_, arrays_.record);
  }

  [[nodiscard]] GradRecord measure_change() const {
    device_.copy(arrays_.outer.change, arrays_.outer.anchor, bytes_of(arrays_.elements));
    device_.elementwise(rows(), CopyPrecise<State, T>{arrays_.outer.change, true}, nullptr);
    return measure(arrays_.outer.change);
  }

  /// A warm-up ends with the weights of the first rank that has finite ones.
  [[nodiscard]] bool enters_mean(std::span<Attendance const> ranks, int rank,
                                 std::int64_t attempts) const {
    if (attempts > plan_.warmup) return ranks[static_cast<std::size_t>(rank)].finite;
    return rank == std::ranges::find_if(ranks, &Attendance::finite) - ranks.begin();
  }

  [[nodiscard]] Meeting tally_up(std::span<Attendance const> ranks, std::int64_t attempts) const {
    Meeting meeting{attempts, steps_};
    double weight = 0;
    for (int rank = 0; rank < comm_.world(); ++rank) {
      Attendance const& member = ranks[static_cast<std::size_t>(rank)];
      LocalTally const& tally = member.tally;
      meeting.skips += steps_ - tally.updates;
      if (!member.finite) meeting.left_out.push_back(rank);
      if (!enters_mean(ranks, rank, attempts)) continue;
      meeting.samples += tally.samples;
      meeting.tokens += tally.tokens;
      meeting.loss += tally.weighted_loss;
      weight += tally.weight;
    }
    if (weight > 0) meeting.loss /= weight;
    return meeting;
  }

  /// Gives all ranks the same weights. Returns the results that would not have been finite.
  ElementSummary merge(std::span<Attendance const> ranks, std::vector<bool> const& has_gradient,
                       Meeting& meeting) {
    auto const replicas = std::ssize(ranks) - std::ssize(meeting.left_out);
    bool const finite = ranks[static_cast<std::size_t>(comm_.rank())].finite;
    bool const warming = meeting.step <= plan_.warmup;
    if (finite && stays_apart()) {
      meeting.moved = norm_of(measure(arrays_.outer.change));
      return {};
    }
    bool const counts = enters_mean(ranks, comm_.rank(), meeting.step);
    if (!counts) clear_change();
    sum_change();

    std::vector<std::uint8_t> held;
    held.reserve(has_gradient.size());
    for (bool const trained : has_gradient) held.push_back(trained ? 0 : 1);
    device_.upload(arrays_.is_held, held.data(), held.size());
    // A step's own draws are numbered from 1.
    OuterStep<State, T> step{arrays_.outer,
                             warming ? average : coefficients(),
                             average,
                             arrays_.is_held,
                             warming || replicas == 0 ? 1 : 1 / static_cast<float>(replicas),
                             local_.layout().tensors,
                             source_,
                             -meeting.step};
    device_.zero(arrays_.summary, sizeof(ElementSummary));
    device_.elementwise(rows(), step, arrays_.summary);
    ElementSummary rejected{};
    for (ElementSummary const& part : comm_.host_all_gather(fetch(device_, arrays_.summary)))
      if (rejected.rejected == 0) rejected = part;
    meeting.moved = norm_of(measure(arrays_.outer.change)) * step.share;
    meeting.undone = replicas == 0 || rejected.rejected > 0;
    if (meeting.undone) {
      clear_change();
      step.trained = average;
    }
    step.writes = true;
    device_.elementwise(rows(), step, nullptr);
    if (meeting.undone) {
      average_field(weight_average, 1 / static_cast<float>(comm_.world()));
      return rejected;
    }

    double const squares = finite ? measure(arrays_.outer.anchor).squares.value() : 0;
    for (double const part : comm_.host_all_gather(squares)) meeting.drift += part;
    meeting.drift = math::sqrt(meeting.drift / static_cast<double>(replicas));
    average_field(weight_average, counts ? step.share : 0);
    if (plan_.average_slots) {
      for (int slot = 0; slot < max_slots; ++slot)
        average_field({slot, sizeof(float)}, finite ? 1 / static_cast<float>(replicas) : 0);
    } else if (meeting.step == plan_.warmup) {
      restart_slots();
    }
    return rejected;
  }

  /// fairseq leaves a lone rank as it is.
  [[nodiscard]] bool stays_apart() const {
    return plan_.rule != OuterRule::diloco && comm_.world() == 1;
  }

  [[nodiscard]] OuterCoefficients coefficients() const {
    auto const lr = static_cast<float>(plan_.lr);
    auto const mu = static_cast<float>(plan_.momentum);
    if (plan_.rule == OuterRule::diloco) return {mu, 1, lr * mu, lr};
    if (plan_.momentum == 0) return average;
    return {mu, lr, plan_.rule == OuterRule::bmuf_nesterov ? 1 + mu : 1, 0};
  }

  void clear_change() const { device_.zero(arrays_.outer.change, bytes_of(arrays_.padded)); }

  /// One rank makes each sum, so that all get the same bits from any communicator.
  void sum_change() const {
    std::int64_t const world = comm_.world();
    if (world == 1) return;
    std::int64_t const most = greatest(plan_.bucket_elements / world, chunk_size);
    comm_.follow();
    for (std::int64_t at = 0; at < arrays_.padded; at += most * world) {
      std::int64_t const each = least(most, (arrays_.padded - at) / world);
      comm_.reduce_scatter(arrays_.outer.change + at, each);
      comm_.all_gather(arrays_.outer.change + at, 4 * each);
    }
    comm_.join();
  }

  /// Makes an fp32 array of the state the mean over the ranks, in which this one has a `share`.
  void average_field(StateField field, float share) const {
    std::vector<Transfer> parts;
    for (Segment row : local_.segments()) {
      if (void* const own = field.array_of(row); own != nullptr)
        parts.push_back({{row.count}, arrays_.outer.change + row.first_element, own});
    }
    if (parts.empty()) return;
    clear_change();
    for (Transfer const& part : parts) {
      if (share > 0) device_.elementwise(table_of(part), Accumulate<float>{share}, nullptr);
    }
    sum_change();
    for (Transfer const& part : parts)
      device_.copy(const_cast<void*>(part.from), part.to, bytes_of(part.count));
  }

  void restart_slots() const {
    for (Segment row : local_.segments()) {
      local_.format().for_each_field(
          row.weight_type, local_.groups().of(row).slots, [&](StateField field) {
            if (field.slot >= 0)
              device_.zero(field.array_of(row), static_cast<std::size_t>(field.bytes(row.count)));
          });
    }
    local_.set_steps(std::vector<std::int64_t>(local_.tensors().all().size()));
  }

  /// With the first of them placed among the model's elements, and not in the flat array.
  [[nodiscard]] ElementSummary faults_in(GradRecord const& change) const {
    ElementSummary faults{};
    for (Segment const& row : local_.segments()) {
      std::int64_t const index = change.first_fault.position() - row.first_element;
      if (index >= 0 && index < row.count) faults.reject(row.origin + index);
    }
    faults.rejected = change.non_finite;
    return faults;
  }

  static Progress blamed(Progress run, Cause cause, ElementSummary const& faults) {
    run.summary = faults;
    run.settle();
    run.outcome.cause = cause;
    run.outcome.updated = false;
    run.outcome.micro_batch = -1;
    return run;
  }

  [[nodiscard]] Progress progress_of(int rank, Progress own) const {
    comm_.host_broadcast(std::span(&own, 1), rank);
    return own;
  }

  /// The replicas' mean, which leaves the momentum as it is.
  static constexpr OuterCoefficients average{1, 0, 0, 1};
  /// It is linear, so the mean of the replicas' averages is the average of their mean.
  static constexpr StateField weight_average{StateField::average, sizeof(float)};

  ProcessGroup<B>& comm_;
  Device<B> const& device_;
  Step& local_;
  LocalSteps plan_;
  RngSeed source_;
  Buffer<B> memory_;
  MeetingLayout arrays_;
};

}  // namespace keel::detail
