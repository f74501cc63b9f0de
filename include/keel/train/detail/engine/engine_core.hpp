#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <keel/comm/detail/agreement.hpp>
#include <keel/comm/single_rank.hpp>
#include <keel/policy/plan.hpp>
#include <keel/train/detail/engine/engine_settings.hpp>
#include <keel/train/detail/engine/given_weight.hpp>
#include <keel/train/detail/engine/pass_runner.hpp>
#include <keel/train/detail/engine/step_runner.hpp>
#include <keel/train/detail/engine/update_graphs.hpp>
#include <keel/train/detail/local/meetings.hpp>
#include <keel/train/detail/recovery/snapshot.hpp>
#include <keel/train/detail/sharding/whole_tensors.hpp>
#include <keel/train/detail/state/engine_state.hpp>
#include <keel/train/detail/step/make_parts.hpp>
#include <keel/train/shard_io.hpp>

namespace keel::detail {

/// The parts of an engine, and the order of its windows and rounds.
template <Backend B, Element T>
class EngineCore {
 public:
  using backend_type = B;
  static constexpr StepKind kind = StepKind::summed;

  struct Parts {
    ShardedModel<B> model;
    RecordExchange<B> records;
    WeightStore<B, T> store;
    PassRunner<B, T> passes;
    StepRunner<B, T> steps;

    Parts(ProcessGroup<B>& comm, TensorList const& tensors, Sharding sharding, StepParts step_parts,
          StepSettings const& settings)
        : model(comm, tensors, sharding),
          records(comm, tensors.scales()),
          store(model),
          passes(model, records, store, settings.options.forward_passes),
          steps(model, records, store, std::move(step_parts), settings) {
      passes.set_scales(steps.scales());
    }
    Parts(Parts const&) = delete;
    Parts& operator=(Parts const&) = delete;
    ~Parts() { model.comm.abandon(); }
  };

  template <class... Settings>
  explicit EngineCore(B backend, Settings const&... settings)
      : backend_(backend), comm_(backend, communicator_for<B>(settings..., SingleRank{})) {}

  template <class... Settings>
  void prepare(Settings const&... settings) {
    settings_ = EngineSettings::from(settings...);
  }

  /// Calls `work` with the device that holds the state: the back end, or under offload the host.
  template <std::invocable<Device<B> const&> Work>
  void on_state_device(Work work) const {
    if (offloads()) return work(Device<Cpu>(Cpu{}));
    work(comm_.main());
  }

  void start(StepParts step_parts, StepSettings const& settings, TensorList const& tensors) {
    check_borrowed(tensors);
    needs_values_ = std::ranges::any_of(tensors.all(), &Tensor::declared);
    Sharding sharding = settings_.sharding;
    sharding.offload = offloads();
    if (settings_.local_steps) alone_ = std::make_unique<ProcessGroup<B>>(backend_, SingleRank{});
    parts_ = std::make_unique<Parts>(alone_ ? *alone_ : comm_, tensors, sharding,
                                     std::move(step_parts), settings);
    plan(0);
  }

  /// Collective. Completes an engine with `LocalSteps`, whose parts are those of a rank alone.
  template <StatePolicy State>
  void start_meetings(State const& state, bool recovers) {
    succeed_together(comm_, [&] {
      check_local_steps(local_steps(), step().groups(), step().format(), recovers);
      if (window_.micro_batches < comm_.world()) {
        refuse("LocalSteps needs a micro-batch for each of the ", comm_.world(),
               " ranks, but an update of ", window_.samples, " samples makes ",
               window_.micro_batches);
      }
      meetings_ =
          std::make_unique<MeetingsOn<B, State, T>>(comm_, step(), local_steps(), rng_seed(state));
    });
  }

  /// What ranks must agree on besides the policies, a line for each thing.
  [[nodiscard]] std::string describe() const {
    std::string text = step().groups().describe() + settings_.sharding.describe() +
                       settings_.describe_local_steps() + settings_.batch_size.describe();
    for (Tensor const& t : tensors().all()) {
      text += concat(
          "tensor '", t.name, "' ", to_string(t.shape), ", ", name_of(t.weight_type), " with ",
          name_of(t.grad_type), " gradients, ", t.declared ? "declared" : "borrowed",
          t.options.frozen ? ", frozen" : "", t.options.decay ? "" : ", no decay", ", group '",
          t.options.group, "', unit '", t.options.unit, "'",
          t.options.fp8 != Fp8Copy::none ? concat(", fp8 ", name_of(t.options.fp8)) : "", "\n");
    }
    for (std::int32_t i = tensors().weight_scales(); i < tensors().scales(); ++i) {
      ScaledTensor const& scaled = tensors().scaled(i);
      text += concat("scale '", scaled.name, "' up to ", magnitude_value(scaled.largest), "\n");
    }
    return text;
  }

  /// A save has taken the step that the program may still ask for. That ends once the program turns
  /// to the next update.
  bool step_is_taken = false;

  [[nodiscard]] ProcessGroup<B>& comm() { return comm_; }
  [[nodiscard]] Device<B> const& device() const { return comm_.main(); }
  [[nodiscard]] Parts& parts() const { return *parts_; }
  [[nodiscard]] ShardedModel<B> const& model() const { return parts_->model; }
  [[nodiscard]] TensorList const& tensors() const { return model().tensors; }
  [[nodiscard]] Step& step() const { return parts_->steps.step(); }
  [[nodiscard]] ProbeFault* probe_fault() const { return &parts_->records.own()->probe; }
  [[nodiscard]] float const* loss_scale_ptr() const { return parts_->steps.loss_scale_ptr(); }
  [[nodiscard]] Window const& window() const { return window_; }
  [[nodiscard]] std::int64_t attempts() const { return attempts_; }
  [[nodiscard]] Dataset const& data() const { return settings_.batch_size.data; }
  [[nodiscard]] bool stopping() const { return stopping_; }
  [[nodiscard]] std::vector<std::string> const& warnings() const { return warnings_; }

  [[nodiscard]] Meetings const& meetings() const { return *meetings_; }
  [[nodiscard]] bool at_meeting() const { return !meetings_ || meetings_->steps() == 0; }
  [[nodiscard]] bool has_outer_momentum() const { return meetings_ && local_steps().momentum != 0; }

  void start_decay() {
    step().start_decay();
    comm_.main().store(&parts_->records.own()->decay, std::uint64_t{1});
  }

  void request_stop() noexcept { stop_requested_.store(true); }

  template <std::invocable<TensorInit const&> Fill>
  void initialize(Fill fill) {
    require_meeting("initialize");
    std::vector<TensorSlices> const slices = slices_by_tensor(model(), step());
    for (std::size_t index = 0; index < slices.size(); ++index) {
      Tensor const& tensor = tensors().all()[index];
      if (!tensor.declared) continue;
      std::vector<float> values;
      succeed_together(comm_, [&] {
        values = host_floats(tensor.count);
        fill(TensorInit{tensor.name, tensor.shape, values});
      });
      comm_.host_broadcast(std::span(values), 0);
      // Under offload, the last weights may still be on their way out.
      comm_.main().synchronize();
      write_tensor(comm_.main(), step(), tensor, slices[index], values);
    }
    parts_->store.invalidate();
    follow_weights();
    needs_values_ = false;
  }

  void refresh_masters() {
    require_meeting("refresh_masters");
    broadcast_borrowed(comm_, model(), step(), [](std::size_t /*tensor*/) { return true; });
    follow_weights();
  }

  void refresh_master(std::size_t index) {
    require_meeting("refresh_master");
    if (Tensor const& tensor = tensors().all()[index]; tensor.declared)
      refuse("'", tensor.name, "' is declared, so only initialize and loading can write to it");
    broadcast_borrowed(comm_, model(), step(), [&](std::size_t tensor) { return tensor == index; });
    follow_weights(tensors().all()[index].options.fp8 != Fp8Copy::none);
  }

  void set_has_gradient(std::size_t index, bool present) {
    require_between_steps("set_has_gradient");
    check_can_take_part(tensors().all()[index], present);
    parts_->model.set_has_gradient(index, present);
    step().history().note_choice(index, present);
  }

  void rebind(TensorList const& moved) {
    tensors().check_same_model(moved);
    for (std::size_t i = 0; Tensor const& is : moved.all()) {
      DType const was = tensors().all()[i++].grad_type;
      if (is.grad_type == was) continue;
      refuse("the gradient of '", is.name, "' is now ", name_of(is.grad_type),
             ", but the engine's buckets are laid out for ", name_of(was));
    }
    check_borrowed(moved);
    model().comm.join();  // Side work may still read the old tables.
    parts_->model.rebind(moved);
    parts_->steps.rebind();
    outdate_graphs();
  }

  /// For when memory that a captured update reads has moved.
  void outdate_graphs() { edition_.reset(); }

  Pass begin(MicroBatch const& batch, double weight) {
    std::int64_t const round = round_of(batch);
    check_setting("a micro-batch's valid tokens or weight", weight, usable_weight(weight),
                  "0, or between 2^-40 and 2^24");
    idle_until(round);
    return begin_pass(static_cast<float>(weight), batch.count);
  }

  /// The same for a weight in the back end's memory.
  Pass begin_with(MicroBatch const& batch, float const* weight) {
    std::int64_t const round = round_of(batch);
    device().check({"a micro-batch's valid tokens or weight", weight, 1, DType::f32});
    idle_until(round);
    float* const own = parts_->passes.own_weight();
    model().comm.join();  // The last round may still read its weight there.
    device().decide(TakeWeight{weight, own, &parts_->records.own()->abandoned, batch.index}, 0);
    model().comm.follow();
    return begin_pass(own, batch.count);
  }

  /// Whether the coming step will be skipped, because of this rank.
  [[nodiscard]] bool abandoned() const { return abandoned_ || parts_->passes.dropped(); }

  /// Whether its peers are then on their way to that step.
  [[nodiscard]] bool abandoned_midway() const { return abandoned() && round_ > 0; }

  void abandon_update() {
    bool const running = parts_->passes.running();
    if (running) parts_->passes.abandon();
    if (!abandoned_)
      abandoned_ = Fault::at((round_ - (running ? 1 : 0)) * comm_.world() + comm_.rank(), false);
  }

  /// Throws if no step can be taken.
  bool will_step() {
    require_idle("step");
    return true;
  }

  /// Returns a verdict as `StepRunner::run` does, which is to be given to `finish_step`.
  std::optional<Progress> start_step(bool wait) {
    require_step("step");
    end_passes();

    StepRecord* const record = parts_->records.own();
    if (abandoned_) comm_.main().store(&record->abandoned, abandoned_);
    send_stop();
    if (std::int64_t const every = model().plan.digest_every; every > 0 && attempts_ % every == 0) {
      comm_.main().elementwise(model().arrays.replica.table, Checksum<T>{}, &record->replica);
    }
    return parts_->steps.run(samples(), wait);
  }

  void finish_step(std::optional<Progress> const& verdict) {
    if (meetings_) return finish_local_step(verdict);
    // Wherever there can be a graph, the verdict is of the step before.
    if (edition_ && verdict && verdict->outcome.attempts > attempts_ &&
        !std::exchange(warned_unseen_, true)) {
      warnings_.emplace_back(
          "a captured update was launched outside replay, so the position in the data lags");
    }
    if (verdict && (verdict->outcome.action != Action::none || verdict->outcome.tries > 1))
      parts_->steps.restart();
    // A step that was queued behind a fatal one has done nothing, so it takes no samples.
    bool const again =
        verdict && (verdict->outcome.action == Action::retry ||
                    (verdict->outcome.fatal && verdict->outcome.attempts <= attempts_));
    attempts_ += again ? 0 : 1;
    plan(again ? window_.first : window_.end());
    if (verdict) act_on(report_of(*verdict));
  }

  /// Collective. Has the ranks meet, unless they have since the last step.
  Meeting meet() {
    if (!meetings_) refuse("meet needs the strategy keel::LocalSteps");
    require_between_steps("meet");
    if (!at_meeting()) hold_meeting();
    return last_meeting_;
  }

  /// Waits for the last step.
  [[nodiscard]] StepReport report() {
    if (error_) throw TrainingError(*error_);
    StepReport last = report_of(progress());
    if (!meetings_) return last;
    last.stop = stopping_;
    if (at_meeting() && last_meeting_.steps > 0) last.meeting = last_meeting_;
    return last;
  }

  [[nodiscard]] Progress progress() {
    Progress const latest = step().progress();
    comm_.check();
    return latest;
  }

  [[nodiscard]] StepReport report_of(Progress const& now) const {
    return report_of(now, comm_.rank());
  }

  /// Under local steps, `now` is the progress of `rank` alone.
  [[nodiscard]] StepReport report_of(Progress const& now, int rank) const {
    StepReport report = step().describe(now);
    if (meetings_) report.rank = report.cause != Cause::none ? rank : -1;
    if (report.micro_batch < 0) return report;
    for (MicroBatch const& batch :
         cut_window(settings_.batch_size, report.position, comm_.world(), report.rank).share) {
      for (std::int64_t i = 0; batch.index == report.micro_batch && i < batch.count; ++i)
        report.suspect_samples.push_back(batch.sample(i));
    }
    return report;
  }

  /// Acts on a verdict, which every rank must do at the same point. So under local steps, only a
  /// meeting can end the run.
  void act_on(StepReport const& report) {
    // A loop on `step_async` may never read a report.
    if (report.applied() && report.missing_samples > 0 && !std::exchange(warned_short_, true))
      warnings_.push_back(to_string(report));
    if (report.zero_rate && !std::exchange(warned_zero_rate_, true))
      warnings_.push_back(to_string(report));
    if (meetings_) return;
    stopping_ = report.stop;
    if (report.fatal) raise(report);
  }

  void clear_error() {
    step().clear_error();
    parts_->steps.restart();
    error_.reset();
  }

  /// Follows the step's progress, which has just been loaded.
  void resume(std::int64_t position, std::uint64_t seed) {
    parts_->steps.restart();
    error_.reset();
    stopping_ = false;
    last_meeting_ = {};
    comm_.main().store(&parts_->records.own()->decay, std::uint64_t{0});
    attempts_ = progress().finished();
    settings_.batch_size.set_seed(seed);
    plan(position);
  }

  /// Follows a change to this rank's slices of the weights.
  void distribute_weights(bool complete) {
    parts_->store.invalidate();
    parts_->store.distribute_all(std::array<Form, 1>{Form::weights});
    follow_weights();
    needs_values_ = needs_values_ && !complete;
  }

  [[nodiscard]] std::string describe_plan() const {
    // The seed is state, which a checkpoint brings with it.
    AnyBatchSize unseeded = settings_.batch_size;
    unseeded.data.seed = 0;
    return model().plan.describe() + settings_.describe_local_steps() + unseeded.describe();
  }

  [[nodiscard]] std::unique_ptr<RunState> state(ProgressCodec codec) {
    return std::make_unique<EngineState<B, EngineCore>>(*this, codec);
  }

  [[nodiscard]] std::size_t snapshot_bytes() const {
    return bytes_of_snapshot(step().segments(), step().groups(), step().format(),
                             !model().plan.shards_state(), comm_.rank(), comm_.world());
  }

  /// Collective. Turns records of this rank's segments into those of the whole tensors.
  void merge_shards(std::span<GradRecord> records) {
    if (model().plan.shards_state()) merge_over_ranks(comm_, records);
  }

  void require_idle(char const* call) {
    step().require_own_weights(call);
    if (parts_->passes.dropped()) abandon_update();
    if (error_) throw TrainingError(*error_);
    require_values(call);
    if (parts_->passes.running()) refuse(call, " was called before the last pass was finished");
  }

  void require_between_steps(char const* call) const {
    if (capturing_) refuse(call, " cannot be captured in a CUDA graph; make this call outside");
    if (abandoned_midway())
      refuse(call, " was called in an abandoned update; call step first, which skips it");
    if (round_ > 0 || parts_->passes.running()) {
      refuse(call,
             " was called in the middle of an update; call it after step, which abandon_update "
             "makes a skip");
    }
  }

  /// For what takes all ranks' weights to be the same.
  void require_meeting(char const* call) const {
    require_between_steps(call);
    step().require_own_weights(call);
    if (at_meeting()) return;
    refuse(call, " needs a meeting, but the ranks have taken ", meetings_->steps(),
           " local step(s) since the last; wait for at_meeting(), or call meet() on every rank");
  }

  void require_values(char const* call) const {
    if (needs_values_)
      refuse(call, " was called before initialize gave the declared tensors their values");
  }

 private:
  friend UpdateGraphs<EngineCore>;

  /// The most micro-batches that are added to one fp32 sum in turn. So many equal ones can be 0.1%
  /// off.
  static constexpr std::int64_t max_terms = 1 << 16;

  [[nodiscard]] bool offloads() const {
    return settings_.sharding.offload && !std::same_as<B, Cpu>;
  }

  void check_borrowed(TensorList const& tensors) const {
    for (Tensor const& tensor : tensors.all()) {
      comm_.main().check(tensor.weight_region());
      comm_.main().check(tensor.grad_region());
    }
  }

  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only local steps ask.
  [[nodiscard]] LocalSteps const& local_steps() const { return *settings_.local_steps; }

  /// A rank that steps alone waits for no busier one, and judges only its own share.
  [[nodiscard]] std::int64_t rounds() const {
    return alone_ ? greatest<std::int64_t>(std::ssize(window_.share), 1) : window_.rounds;
  }
  [[nodiscard]] Samples samples() const {
    return {window_.first, alone_ ? window_.share_samples() : window_.samples};
  }

  /// Refuses before CUDA does, which would also spoil the user's capture.
  void require_eager(char const* call) const {
    if (capturing_ || !comm_.capturing()) return;
    refuse(call,
           " cannot be captured in a CUDA graph by itself; run the update's passes inside "
           "Engine::capture, which adds the step");
  }

  void require_step(char const* call) {
    if (capturing_) refuse(call, " was called inside capture, which adds the step itself");
    require_eager(call);
    require_samples(call);
  }

  void require_samples(char const* call) {
    require_idle(call);
    if (window_.samples == 0)
      refuse("the last epoch is over, so there is no step to take; see done()");
  }

  std::int64_t round_of(MicroBatch const& batch) {
    require_eager("begin");
    require_idle("begin");
    step_is_taken = false;
    std::int64_t const round = batch.index / comm_.world();
    if (round < round_ || round >= std::ssize(window_.share) ||
        window_.share[static_cast<std::size_t>(round)].first != batch.first) {
      refuse("micro-batch ", batch.index, " at position ", batch.first,
             " is not one of this rank's that are still to run in this update; to give that up, "
             "call abandon_update and step");
    }
    return round;
  }

  void begin_round(Number weight, std::int64_t count) {
    std::int64_t const round = round_++;
    parts_->passes.begin_round(
        {round * comm_.world() + comm_.rank(), round == 0, round_ == rounds()}, weight, count);
  }

  Pass begin_pass(Number weight, std::int64_t count) {
    begin_round(weight, count);
    return {parts_->passes, parts_->steps.loss_scale_ptr(), true, parts_->passes.lease()};
  }

  void idle_until(std::int64_t round) {
    while (round_ < round) {
      begin_round(0, 0);
      parts_->passes.finish(0.0);
    }
  }

  void end_passes() {
    idle_until(rounds());
    parts_->passes.end_window();
  }

  void send_stop() const {
    if (stop_requested_.load() && !meetings_)
      comm_.main().store(&parts_->records.own()->stop, std::uint64_t{1});
  }

  [[noreturn]] void raise(StepReport const& report) {
    error_ = report;
    throw TrainingError(report);
  }

  /// Follows a change that all ranks have made to their weights.
  void follow_weights(bool with_copies = true) {
    if (with_copies) parts_->steps.refresh_copies();
    if (meetings_ && at_meeting()) meetings_->anchor();
  }

  /// A rank that has failed goes on through its samples, so that it reaches the meeting.
  void finish_local_step(std::optional<Progress> const& verdict) {
    ++attempts_;
    plan(window_.end());
    if (verdict) act_on(report_of(*verdict));
    if (local_steps().meets_after(attempts_) || window_.samples == 0) hold_meeting();
  }

  void hold_meeting() {
    Minutes const minutes =
        meetings_->hold(attempts_, stop_requested_.load(), model().has_gradient);
    parts_->steps.refresh_copies();
    last_meeting_ = minutes.meeting;
    stopping_ = stopping_ || minutes.stop;
    // A loop on `step_async` may never read a report.
    if (!last_meeting_.left_out.empty() && !std::exchange(warned_left_out_, true))
      warnings_.push_back(to_string(last_meeting_));
    if (!minutes.failure) return;
    StepReport report = report_of(*minutes.failure, minutes.failed_rank);
    report.stop = stopping_;
    report.meeting = last_meeting_;
    raise(report);
  }

  void plan(std::int64_t position) {
    window_ = {position};  // So that the run can still be saved if the next window is refused.
    round_ = 0;
    abandoned_ = {};
    window_ = cut_window(settings_.batch_size, position, comm_.world(), comm_.rank(),
                         max_terms * (model().plan.ordered() ? 1 : comm_.world()));
    // A plan whose windows vary would otherwise warn at every step.
    if (!warnings_.empty() || (position > 0 && window_.rounds > 1)) return;
    if (std::string warning = idle_warning(window_, comm_.world()); !warning.empty()) {
      warnings_.push_back(std::move(warning));
    }
  }

  B backend_;
  ProcessGroup<B> comm_;
  std::unique_ptr<ProcessGroup<B>> alone_;  ///< Under local steps, the world that the parts know.
  EngineSettings settings_{{}, FixedAccumulation{}};
  std::unique_ptr<Parts> parts_;
  std::unique_ptr<Meetings> meetings_;  ///< Null without local steps.
  Meeting last_meeting_;
  std::shared_ptr<void> edition_;  ///< Each `CapturedUpdate` that is still good points to it.
  Window window_;
  std::int64_t round_ = 0;
  std::int64_t attempts_ = 0;
  Fault abandoned_ = {};  ///< The micro-batch at which this rank gave up the update.
  bool needs_values_ = false;
  bool stopping_ = false;
  bool capturing_ = false;  ///< Inside `UpdateGraphs::capture`.
  bool warned_left_out_ = false;
  bool warned_unseen_ = false;
  bool warned_short_ = false;
  bool warned_zero_rate_ = false;
  std::optional<StepReport> error_;
  std::vector<std::string> warnings_;
  std::atomic<bool> stop_requested_ = false;
  static_assert(std::atomic<bool>::is_always_lock_free);
};

}  // namespace keel::detail
