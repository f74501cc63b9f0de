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
#include <keel/train/detail/engine/engine_settings.hpp>
#include <keel/train/detail/engine/pass_runner.hpp>
#include <keel/train/detail/engine/step_runner.hpp>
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
      : comm_(backend, communicator_for<B>(settings..., SingleRank{})) {}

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
    parts_ = std::make_unique<Parts>(comm_, tensors, sharding, std::move(step_parts), settings);
    plan(0);
  }

  /// What ranks must agree on besides the policies, a line for each thing.
  [[nodiscard]] std::string describe() const {
    std::string text = step().groups().describe() + settings_.sharding.describe() +
                       settings_.batch_size.describe();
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

  void request_stop() noexcept { stop_requested_.store(true); }

  template <std::invocable<TensorInit const&> Fill>
  void initialize(Fill fill) {
    require_between_steps("initialize");
    step().require_own_weights("initialize");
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
    parts_->steps.refresh_copies();
    needs_values_ = false;
  }

  void refresh_masters() {
    require_between_steps("refresh_masters");
    step().require_own_weights("refresh_masters");
    broadcast_borrowed(model(), step(), [](std::size_t /*tensor*/) { return true; });
    parts_->steps.refresh_copies();
  }

  void refresh_master(std::size_t index) {
    require_between_steps("refresh_master");
    step().require_own_weights("refresh_master");
    if (Tensor const& tensor = tensors().all()[index]; tensor.declared)
      refuse("'", tensor.name, "' is declared, so only initialize and loading can write to it");
    broadcast_borrowed(model(), step(), [&](std::size_t tensor) { return tensor == index; });
    if (tensors().all()[index].options.fp8 != Fp8Copy::none) parts_->steps.refresh_copies();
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
    comm_.join();  // Side work may still read the old tables.
    parts_->model.rebind(moved);
    parts_->steps.rebind();
  }

  Pass begin(MicroBatch const& batch, double weight) {
    require_idle("begin");
    step_is_taken = false;
    std::int64_t const round = batch.index / comm_.world();
    if (round < round_ || round >= std::ssize(window_.share) ||
        window_.share[static_cast<std::size_t>(round)].first != batch.first) {
      refuse("micro-batch ", batch.index, " at position ", batch.first,
             " is not one of this rank's that are still to run in this update; to give that up, "
             "call abandon_update and step");
    }
    check_setting("a micro-batch's valid tokens or weight", weight,
                  weight == 0 || (weight >= min_weight && weight <= max_weight),
                  "0, or between 2^-40 and 2^24");
    idle_until(round);
    parts_->passes.begin_round(round_++, window_.rounds, static_cast<float>(weight), batch.count);
    return {parts_->passes, parts_->steps.loss_scale_ptr(), true, parts_->passes.lease()};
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
    require_idle("step");
    if (window_.samples == 0)
      refuse("the last epoch is over, so there is no step to take; see done()");
    idle_until(window_.rounds);
    parts_->passes.end_window();

    StepRecord* const record = parts_->records.own();
    if (abandoned_) comm_.main().store(&record->abandoned, abandoned_);
    if (stop_requested_.load()) comm_.main().store(&record->stop, std::uint64_t{1});
    if (std::int64_t const every = model().plan.digest_every; every > 0 && attempts_ % every == 0) {
      comm_.main().elementwise(model().arrays.replica.table, Checksum<T>{}, &record->replica);
    }
    return parts_->steps.run(window_, wait);
  }

  void finish_step(std::optional<Progress> const& verdict) {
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

  /// Waits for the last step.
  [[nodiscard]] StepReport report() {
    if (error_) throw TrainingError(*error_);
    return report_of(progress());
  }

  [[nodiscard]] Progress progress() {
    Progress const latest = step().progress();
    comm_.check();
    return latest;
  }

  [[nodiscard]] StepReport report_of(Progress const& now) const {
    StepReport report = step().describe(now);
    if (report.micro_batch < 0) return report;
    for (MicroBatch const& batch :
         cut_window(settings_.batch_size, report.position, comm_.world(), report.rank).share) {
      for (std::int64_t i = 0; batch.index == report.micro_batch && i < batch.count; ++i)
        report.suspect_samples.push_back(batch.sample(i));
    }
    return report;
  }

  /// Acts on a verdict, which every rank must do at the same point.
  void act_on(StepReport const& report) {
    stopping_ = report.stop;
    // A loop on `step_async` may never read a report.
    if (report.applied() && report.missing_samples > 0 && !std::exchange(warned_short_, true))
      warnings_.push_back(to_string(report));
    if (report.zero_rate && !std::exchange(warned_zero_rate_, true))
      warnings_.push_back(to_string(report));
    if (!report.fatal) return;
    error_ = report;
    throw TrainingError(report);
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
    attempts_ = progress().finished();
    settings_.batch_size.set_seed(seed);
    plan(position);
  }

  /// Follows a change to this rank's slices of the weights.
  void distribute_weights(bool complete) {
    parts_->store.invalidate();
    parts_->store.distribute_all(std::array<Form, 1>{Form::weights});
    parts_->steps.refresh_copies();
    needs_values_ = needs_values_ && !complete;
  }

  [[nodiscard]] std::string describe_plan() const {
    // The seed is state, which a checkpoint brings with it.
    AnyBatchSize unseeded = settings_.batch_size;
    unseeded.data.seed = 0;
    return model().plan.describe() + unseeded.describe();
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
    if (abandoned_midway())
      refuse(call, " was called in an abandoned update; call step first, which skips it");
    if (round_ > 0 || parts_->passes.running()) {
      refuse(call,
             " was called in the middle of an update; call it after step, which abandon_update "
             "makes a skip");
    }
  }

  void require_values(char const* call) const {
    if (needs_values_)
      refuse(call, " was called before initialize gave the declared tensors their values");
  }

 private:
  /// Weights are floats in the accumulation, where token counts have to be exact and products
  /// normal.
  static constexpr double min_weight = 0x1p-40;
  static constexpr double max_weight = 0x1p24;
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

  void idle_until(std::int64_t round) {
    for (; round_ < round; ++round_) {
      parts_->passes.begin_round(round_, window_.rounds, 0, 0);
      parts_->passes.finish(0.0);
    }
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

  ProcessGroup<B> comm_;
  EngineSettings settings_{{}, FixedAccumulation{}};
  std::unique_ptr<Parts> parts_;
  Window window_;
  std::int64_t round_ = 0;
  std::int64_t attempts_ = 0;
  Fault abandoned_ = {};  ///< The micro-batch at which this rank gave up the update.
  bool needs_values_ = false;
  bool stopping_ = false;
  bool warned_short_ = false;
  bool warned_zero_rate_ = false;
  std::optional<StepReport> error_;
  std::vector<std::string> warnings_;
  std::atomic<bool> stop_requested_ = false;
  static_assert(std::atomic<bool>::is_always_lock_free);
};

}  // namespace keel::detail
