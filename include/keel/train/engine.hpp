#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <keel/train/captured_update.hpp>
#include <keel/train/cross_check.hpp>
#include <keel/train/detail/engine/engine_core.hpp>
#include <keel/train/detail/front_end.hpp>
#include <keel/train/engine_memory.hpp>
#include <keel/train/with_average.hpp>

namespace keel {

/// One evaluation batch's mean loss, and the valid tokens that it is the mean over.
struct BatchLoss {
  Number loss;
  std::int64_t tokens;
};

/// The same for a weighted mean, with the sum of its weights.
struct WeightedLoss {
  Number loss;
  double weight;
};

/// What `Engine::evaluate` found over all ranks' batches.
struct Evaluation {
  double loss;          ///< The weighted mean; 0 if there were no tokens.
  std::int64_t tokens;  ///< With fractions rounded up.
};

/// What weighted terms of a loss add up to: a number that need not be whole.
template <class W>
concept LossWeight = std::convertible_to<W, double> && !std::integral<W> && !std::is_enum_v<W>;

/// An optimizer with a batch plan, accumulation, sharding and offload, on any number of ranks.
///
/// `Policies` are those of `Optimizer`, plus a communicator, a `ShardingStrategy` and a
/// `BatchSizePolicy`, which default to `SingleRank`, `Replicated` and `FixedAccumulation`. A member
/// that is *collective* must be called on every rank, in the same order.
template <Backend B, Element T, class... Policies>
class Engine {
  using Core = detail::EngineCore<B, detail::Native<T>>;
  using FrontEnd = detail::FrontEnd<Core, T, Policies...>;
  using Resolved = typename FrontEnd::Resolved;

 public:
  /// The update rule among the policies.
  using rule_type = typename Resolved::Rule;

  /// Collective. Allocates all that the engine needs, and gives every rank rank 0's borrowed
  /// weights.
  ///
  /// @throws std::invalid_argument on every rank, if any rank's tensors or policies are bad or
  /// differ.
  template <class... Settings>
  Engine(B backend, Parameters<T> const& params, Settings const&... settings)
      : front_(std::make_unique<FrontEnd>(backend, tensors_of(params), settings...)) {
    if constexpr (detail::TakesLocalSteps<Settings...>)
      core().start_meetings(front_->policies().state, front_->is_recovering());
  }

  /// Collective. Gives declared tensors their values, one at a time in declared order, so that the
  /// whole model is never in one place. Rank 0's values count, and masters keep their full
  /// precision.
  /// @param fill is called with each declared tensor, and writes its values.
  /// @throws std::invalid_argument for a value that the tensor's type cannot hold, or if `fill` has
  /// thrown on another rank.
  template <std::invocable<TensorInit const&> Fill>
  void initialize(Fill fill) {
    core().initialize(std::move(fill));
  }

  /// Collective. After writing to borrowed weights: gives all ranks rank 0's, and resets the
  /// masters of the elements that have changed.
  /// @throws std::invalid_argument in the middle of an update.
  void refresh_masters() { core().refresh_masters(); }

  /// Collective. The same for one tensor.
  /// @throws std::invalid_argument for a tensor that is unknown or declared.
  void refresh_master(std::string_view name) { core().refresh_master(index_of(name)); }

  /// Takes this rank's borrowed tensors at the addresses of `params`, which must otherwise equal
  /// the first list, and keeps all state. Weights must have been copied there. Call it at any time:
  /// a pass reads the gradients that are bound when it finishes. May wait.
  /// @throws std::invalid_argument for another model or gradient type, or memory that the back end
  /// cannot use. Nothing changes then.
  void rebind(Parameters<T> const& params) { core().rebind(tensors_of(params)); }

  // An update.

  /// This rank's share of the coming update. It may be empty, and is once this rank has abandoned
  /// the update.
  [[nodiscard]] std::vector<MicroBatch> micro_batches() const {
    return core().abandoned() ? std::vector<MicroBatch>{} : window().share;
  }

  /// Starts a pass.
  /// @param tokens is the number of terms in its mean loss; with none, it is left out.
  /// @param batch is one of `micro_batches()`, taken in order.
  /// @throws std::invalid_argument for another batch, tokens outside [0, 2^24], an unfinished pass,
  /// or tensors that have no values yet.
  Pass begin(MicroBatch const& batch, std::int64_t tokens) {
    return begin(batch, static_cast<double>(tokens));
  }

  /// The same for a loss that is a weighted mean, given the sum of its weights: 0, or from 2^-40 to
  /// 2^24. It is rounded to a float.
  template <LossWeight W>
  Pass begin(MicroBatch const& batch, W const& weight) {
    front_->set_micro_batch(static_cast<double>(weight) > 0 ? batch.index : -1);
    return core().begin(batch, static_cast<double>(weight));
  }

  /// The same for tokens or a weight in the back end's memory. They are read as the pass starts
  /// there, so a captured update sees new ones. One that is out of range abandons the update.
  template <std::same_as<float> W>
  Pass begin(MicroBatch const& batch, W const* weight) {
    front_->set_micro_batch(batch.index);
    return core().begin_with(batch, weight);
  }

  /// Has the coming step skipped on all ranks, with `Cause::abandoned`. It is for a failure outside
  /// a pass, since a pass that is left unfinished does the same. One rank may call it alone.
  /// @throws std::invalid_argument while a unit's scope is open.
  void abandon_update() { core().abandon_update(); }

  /// The engine's `Probes`, or `NoProbes` if its policies have no `Probing`.
  [[nodiscard]] auto& probes() { return front_->probes(); }

  /// Collective. Ends the update and moves on to the next samples, whether or not it is applied,
  /// unless they are to be retried. On CUDA, without offload or a recovery policy, it waits only
  /// for the step before.
  ///
  /// @throws TrainingError at the same step on every rank; CommError if a peer is lost.
  void step_async() {
    if (std::exchange(core().step_is_taken, false)) return;
    core().finish_step(front_->step([&](bool wait) { return core().start_step(wait); }));
  }

  /// Collective. The same, but waits for this step and returns its report.
  StepReport step() {
    step_async();
    return wait_for_step();
  }

  /// Collective. Takes a step, and repeats its verdict and this rank's update on a host copy, as
  /// `Optimizer::cross_check` does. Both start from the same sums and the same statistics.
  [[nodiscard]] std::vector<Difference> cross_check() {
    return front_->cross_check([&] { step(); });
  }

  /// Waits for the last step. One rank may call it alone, so it never throws ahead of the others:
  /// until a step has raised a fatal verdict, it returns that verdict with `fatal` set.
  [[nodiscard]] StepReport report() const { return core().report(); }

  /// Collective, between updates. Under `LocalSteps`, has the ranks meet now, unless they have
  /// since the last step. Returns the last meeting. Later ones stay where they were due.
  /// @throws TrainingError on every rank, if one has failed; std::invalid_argument under another
  /// strategy.
  Meeting meet() { return core().meet(); }

  /// Collective. Lets the run go on after a `TrainingError`.
  void clear_error() { core().clear_error(); }

  /// Collective, between updates. Calls `forward(i, pass)` for each of this rank's `batches`, whose
  /// number may differ from rank to rank. It returns that batch's `BatchLoss` or `WeightedLoss`. No
  /// training state changes.
  /// @throws what `forward` throws, and then std::invalid_argument on the other ranks; the engine
  /// can go on. std::invalid_argument in the middle of an update, or for a negative count.
  template <std::invocable<std::int64_t, Pass&> Forward>
  Evaluation evaluate(std::int64_t batches, Forward forward) {
    core().require_between_steps("evaluate");
    core().require_values("evaluate");
    front_->set_micro_batch(-1);
    auto& [model, records, store, passes, steps] = core().parts();
    std::vector<std::int64_t> const counts = core().comm().host_all_gather(batches);
    detail::check_at_least("the number of evaluation batches", (std::ranges::min)(counts), 0);
    model.comm.main().zero(records.evaluation(), sizeof(detail::LossRecord));
    std::exception_ptr failure;
    for (std::int64_t i = 0, rounds = (std::ranges::max)(counts); i < rounds; ++i) {
      passes.begin_evaluation();
      try {
        if (i < batches && !failure) {
          Pass pass(passes, steps.loss_scale_ptr(), false);
          auto const [loss, weight] = weighted(forward(i, pass));
          detail::check_setting("an evaluation batch's tokens or weight", weight,
                                weight == 0 || (weight >= 0x1p-40 && weight <= 0x1p63),
                                "0, or between 2^-40 and 2^63");
          loss.check(model.comm.main(), "the loss");
          records.add_loss(records.evaluation(), loss, weight, 0, 0);
        }
      } catch (...) {
        failure = std::current_exception();  // Its peers still need this rank's collectives.
      }
      passes.end_evaluation();
    }
    succeed_together(core().comm(), [&] {
      if (failure) std::rethrow_exception(failure);
    });
    detail::LossRecord total{};
    for (auto const& part :
         core().comm().host_all_gather(detail::fetch(model.comm.main(), records.evaluation()))) {
      total.merge(part);
    }
    return {total.mean(), static_cast<std::int64_t>(total.tokens)};
  }

  // CUDA graphs, on one rank.

  /// While the engine's stream is being captured, records a whole update: `passes()`, which is the
  /// loop over `micro_batches()`, and then the step. Nothing runs, and the run stays where it is.
  /// @throws std::invalid_argument with several ranks, offload, a recovery policy or `LocalSteps`,
  /// outside a capture, or in the middle of an update; and what `passes` throws.
  template <std::invocable Passes>
    requires(!std::same_as<B, Cpu>)
  [[nodiscard]] CapturedUpdate capture(Passes passes) {
    return graphs().capture(front_->is_recovering(), std::move(passes));
  }

  /// Whether the coming update has the micro-batches and the tensors of a captured one.
  [[nodiscard]] bool can_replay(CapturedUpdate const& update) const {
    return graphs().objection(update).empty();
  }

  /// Takes the place of an update's passes and `step_async`.
  /// `launch()` is to launch the graph once on the engine's stream, and may return CUDA's status.
  /// @throws std::invalid_argument unless `can_replay`, or if the launch fails; nothing changes
  /// then. TrainingError as `step_async` does.
  template <std::invocable Launch>
  void replay_async(CapturedUpdate const& update, Launch launch) {
    graphs().replay(update, std::move(launch));
  }

  /// The same, but waits for this step and returns its report.
  template <std::invocable Launch>
  StepReport replay(CapturedUpdate const& update, Launch launch) {
    replay_async(update, std::move(launch));
    return wait_for_step();
  }

  // Where the run is. These do not wait.

  [[nodiscard]] int rank() const { return core().comm().rank(); }

  /// The number of ranks.
  [[nodiscard]] int world() const { return core().comm().world(); }

  /// Steps taken, applied or not.
  [[nodiscard]] std::int64_t attempts() const { return core().attempts(); }

  /// The coming update's samples, and this rank's share.
  [[nodiscard]] Window const& window() const {
    core().step_is_taken = false;
    return core().window();
  }

  /// Whether the last epoch is over or a stop was requested. It turns true on all ranks at one
  /// step.
  [[nodiscard]] bool done() const { return core().window().samples == 0 || core().stopping(); }

  /// Whether all ranks have the same weights, as saving and loading need. Only `LocalSteps` makes
  /// it false: from a step until the next meeting.
  [[nodiscard]] bool at_meeting() const { return core().at_meeting(); }

  /// Asks all ranks to stop; see `done`. Safe in a signal handler, and from any thread.
  void request_stop() noexcept { core().request_stop(); }

  /// Things worth telling the user once, such as idle ranks or a short batch. The same on every
  /// rank, unless they take local steps.
  [[nodiscard]] std::vector<std::string> const& warnings() const { return core().warnings(); }

  /// The loss scale in the back end's memory, at an address that never changes.
  [[nodiscard]] float const* loss_scale_ptr() const { return core().loss_scale_ptr(); }

  // These wait for the back end.

  /// The number by which to multiply the next loss. Waits.
  [[nodiscard]] float loss_scale() const { return core().progress().outcome.next_loss_scale; }

  /// As `Optimizer::lr`.
  [[nodiscard]] double lr() const { return core().parts().steps.base_rate(); }

  /// Steps applied. Waits.
  [[nodiscard]] std::int64_t updates() const { return core().progress().outcome.updates; }

  /// Collective. A host copy of a tensor's full-precision weights, on every rank.
  /// @throws std::invalid_argument for a tensor that is unknown or frozen, or in the middle of an
  /// update.
  [[nodiscard]] std::vector<float> master(std::string_view name) const {
    core().require_between_steps("master");
    return read_tensor(core().model(), core().step(), index_of(name), detail::Field::weights());
  }

  /// Collective. The same for its `WeightAverage`.
  [[nodiscard]] std::vector<float> average(std::string_view name) const {
    detail::require_average(core().step().format().has_average, "average");
    core().require_between_steps("average");
    return read_tensor(core().model(), core().step(), index_of(name), detail::Field::average());
  }

  /// Collective. The same for one of a tensor's slots.
  [[nodiscard]] std::vector<float> slot(std::string_view name, int index) const {
    core().require_between_steps("slot");
    core().step().groups().check_slot(name, index_of(name), index);
    return read_tensor(core().model(), core().step(), index_of(name), detail::Field{index});
  }

  /// Collective. A 64-bit hash of all master weights by their position in the model, which no world
  /// size or stage changes. Frozen tensors are left out.
  [[nodiscard]] std::uint64_t digest() const {
    core().require_between_steps("digest");
    std::uint64_t own = 0;
    core().on_state_device([&](auto const& device) {
      own = detail::master_checksum<detail::Native<T>>(device, core().step());
    });
    if (!core().model().plan.shards_state()) return own;
    std::uint64_t sum = 0;
    for (std::uint64_t const part : core().comm().host_all_gather(own)) sum += part;
    return sum;
  }

  /// Collective, between updates. The last update's statistics of one tensor's gradient, as the
  /// mean over all ranks' tokens. They still carry the loss scale.
  /// @throws std::invalid_argument for an unknown name, or in the middle of an update.
  [[nodiscard]] GradStats grad_stats(std::string_view name) const {
    core().require_between_steps("grad_stats");
    std::size_t const tensor = index_of(name);
    double const weight = core().progress().outcome.weight;
    detail::GradRecord record{};
    core().on_state_device(
        [&](auto const& device) { record = detail::measure_sums(device, core().step(), tensor); });
    core().merge_shards({&record, 1});
    GradStats stats = detail::summarise(record, core().tensors().all()[tensor].origin);
    if (weight > 0) {
      stats.norm /= weight;
      stats.max_abs /= weight;
    }
    return stats;
  }

  /// As `Optimizer::track_norms`, for this rank's part of the state. Give every rank the same
  /// value.
  void track_norms(bool on = true) {
    if (on != front_->tracks_norms()) core().outdate_graphs();
    front_->track_norms(on);
  }

  /// Collective, between updates. As `Optimizer::norms`. No world size or stage changes their bits.
  [[nodiscard]] std::vector<TensorNorms> norms() const {
    core().require_between_steps("norms");
    return front_->norms();
  }

  // Settings.

  /// As `Optimizer::set_lr`. Give every rank the same value: that is not checked.
  void set_lr(Number lr) {
    lr.check(core().comm().main(), "set_lr's rate");
    core().parts().steps.set_rate(lr);
  }

  /// As `Optimizer::start_decay`. One rank's call starts it on all, with the coming step; under
  /// `LocalSteps`, the others follow from the next meeting.
  void start_decay() { core().start_decay(); }

  /// As `Optimizer::set_group`. Give every rank the same settings: that is not checked.
  void set_group(std::string_view name, rule_type const& rule) { set_group<rule_type>(name, rule); }

  /// The same for a group whose rule is of another type.
  template <detail::RuleAmong<typename Resolved::Rules> Rule>
  void set_group(std::string_view name, Rule const& rule) {
    core().step().set_group(Resolved::group(name, rule));
  }

  /// Between updates. As `Optimizer::set_has_gradient`, but `rebind` does not undo it. Give every
  /// rank the same value. A pass still lends the gradient of a declared tensor that takes no part,
  /// and drops what is written there. For a borrowed tensor it may wait.
  /// @throws std::invalid_argument for a tensor that is unknown or frozen.
  void set_has_gradient(std::string_view name, bool present) {
    core().set_has_gradient(index_of(name), present);
  }

 private:
  [[nodiscard]] Core& core() const { return front_->core(); }
  [[nodiscard]] std::size_t index_of(std::string_view name) const {
    return core().tensors().index_of(name);
  }

  [[nodiscard]] auto graphs() const { return detail::UpdateGraphs<Core>(core()); }

  StepReport wait_for_step() {
    StepReport last = report();
    core().act_on(last);
    return last;
  }

  static WeightedLoss weighted(WeightedLoss const& result) { return result; }
  static WeightedLoss weighted(BatchLoss const& result) {
    return {result.loss, static_cast<double>(result.tokens)};
  }

  /// Lets a handler save. The other ranks are taking this step.
  void skip_abandoned() {
    try {
      step();
      core().step_is_taken = true;
    } catch (TrainingError const&) {  // NOLINT(bugprone-empty-catch)
      // The next step raises it again.
    }
  }

  friend std::unique_ptr<detail::RunState> run_state(Engine& engine) {
    if (engine.core().abandoned_midway()) engine.skip_abandoned();
    engine.core().require_meeting("saving, loading, exporting or with_average");
    return engine.front_->state();
  }

  std::unique_ptr<FrontEnd> front_;
};

template <Backend B, Element T, class... Settings>
Engine(B, Parameters<T> const&, Settings...) -> Engine<B, T, Settings...>;

}  // namespace keel
