#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <keel/train/detail/front_end.hpp>
#include <keel/train/detail/optimizer/optimizer_core.hpp>
#include <keel/train/with_average.hpp>

// `Optimizer` with no back end. train/optimizer.hpp adds the CPU's.
namespace keel {

/// One safe step over borrowed tensors: unscale, check, clip, update, narrow, adjust the scale.
///
/// `Policies` are in any order, at most one of each kind. The defaults are `AdamW`, `NoScale`,
/// `NonFinite`, `NoClip`, `ConstantRate` and `Fp32State`. Members that return a result wait for the
/// back end; the others only enqueue, unless they say otherwise. Use it from one thread at a time.
///
/// With a communicator among the policies, ranks that hold different tensors share one norm and one
/// verdict. Gradients are not exchanged. Construction and steps are then collective.
template <Backend B, Element T, class... Policies>
class Optimizer {
  static constexpr bool shared = detail::count_kind<detail::Kind::communicator, Policies...> > 0;
  using Core = std::conditional_t<shared, detail::SharedOptimizerCore<B>, detail::OptimizerCore<B>>;
  using FrontEnd = detail::FrontEnd<Core, T, Policies...>;
  using Resolved = typename FrontEnd::Resolved;

 public:
  /// The update rule among the policies.
  using rule_type = typename Resolved::Rule;

  /// Allocates all state and copies the weights into their masters, so load the weights first.
  ///
  /// `settings` are any of the policies, an `Options`, and `Group`s or a vector of them.
  ///
  /// @throws std::invalid_argument for a bad setting, or memory that the back end cannot use.
  template <class... Settings>
  Optimizer(B backend, Parameters<T> const& params, Settings const&... settings)
      : front_(std::make_unique<FrontEnd>(backend, tensors_of(params), settings...)) {
    using detail::count_kind, detail::Kind;
    static_assert(count_kind<Kind::sharding, Policies..., Settings...> +
                          count_kind<Kind::batch_size, Policies..., Settings...> ==
                      0,
                  "keel: an Optimizer has no sharding or batch plan. Use keel::Engine.");
    static_assert(
        shared == (count_kind<Kind::communicator, Settings...> > 0),
        "keel: a communicator must be both in the optimizer's type and among its arguments.");
  }

  /// Takes a step and returns its report. `loss` is the unscaled loss, and may be left out.
  ///
  /// @throws TrainingError as `report` does.
  StepReport step(Number loss = {}) {
    step_async(loss);
    return report();
  }

  /// Enqueues a step. It neither blocks nor allocates, so a CUDA graph can capture it; a loss given
  /// by value is then the same in every replay, so give it by pointer. With a recovery policy
  /// it waits, and cannot be captured.
  /// @throws std::invalid_argument for a loss that the back end cannot read, or if the schedule is
  /// `Counted` and `set_batch` has not given its count.
  void step_async(Number loss = {}) {
    loss.check(core().device(), "the loss");
    core().step().require_batch();
    front_->step([&](bool wait) {
      core().enqueue(loss);
      return wait ? std::optional(core().progress()) : std::nullopt;
    });
  }

  /// Takes a step, and takes it also on a host copy with one thread and no SIMD. Lists what differs
  /// by as much as a bit, which should be nothing. Slow, and needs the memory for that copy.
  /// @throws std::invalid_argument as `step_async` does.
  [[nodiscard]] std::vector<Difference> cross_check(Number loss = {})
    requires(!shared)
  {
    return front_->cross_check([&] { step_async(loss); });
  }

  /// The optimizer's `Probes`, or `NoProbes` if its policies have no `Probing`. What they record
  /// counts towards the next step.
  [[nodiscard]] auto& probes() { return front_->probes(); }

  /// Waits for the last step and returns its report.
  ///
  /// @throws TrainingError if that step or an earlier one ended the run. Steps after that one
  /// change nothing until `clear_error`.
  [[nodiscard]] StepReport report() const {
    StepReport report = core().report_of(core().progress());
    if (report.fatal) throw TrainingError(report);
    return report;
  }

  /// Lets the run go on after a `TrainingError`, with a fresh skip budget. Waits.
  void clear_error() { core().step().clear_error(); }

  /// The number by which to multiply the next loss.
  [[nodiscard]] float loss_scale() const {
    return core().step().progress().outcome.next_loss_scale;
  }

  /// The same number in the back end's memory, at an address that never changes. Does not wait.
  [[nodiscard]] float const* loss_scale_ptr() const { return core().step().loss_scale_ptr(); }

  /// Steps taken, applied or not. Throws as `report` does, so that a loop on it ends.
  [[nodiscard]] std::int64_t attempts() const {
    StepReport const last = report();
    return last.attempts - (last.retry() ? 1 : 0);
  }

  /// Steps applied. Throws as `report` does.
  [[nodiscard]] std::int64_t updates() const { return report().updates; }

  /// Replaces the rule's `lr` from the next step on. Groups keep their proportion to it, and the
  /// schedule still multiplies it. A pointer is read by every later step, and must outlive them.
  /// @throws std::invalid_argument for a rate that is negative or not finite, or if the optimizer's
  /// own `lr` is 0 and a group's is not.
  void set_lr(Number lr) {
    lr.check(core().device(), "set_lr's rate");
    core().step().set_rate(lr);
  }

  /// The rate of tensors in no group, before the schedule: the last given to `set_lr`, or else the
  /// rule's. It waits only to read a pointer.
  [[nodiscard]] double lr() const { return core().step().base_rate(); }

  /// Starts the decay of a `WarmupStableDecay` with the next step, or the next replay of a graph.
  /// Checkpoints and rollbacks keep its place in the schedule, and a second call changes nothing.
  /// With a communicator, call it on every rank before the same step: that is not checked.
  /// @throws std::invalid_argument if the schedule has no decay to start.
  void start_decay() { core().step().start_decay(); }

  /// Says how many samples and tokens each of the following steps has, for a `Counted` schedule and
  /// the reports; 0 leaves one uncounted. A graph's next replay sees them. With a communicator,
  /// give every rank the same numbers: that is not checked.
  /// @throws std::invalid_argument for a number outside [0, 2^40].
  void set_batch(std::int64_t samples, std::int64_t tokens = 0) {
    core().step().set_batch({samples, tokens});
  }

  /// Replaces a group's settings. The empty name stands for the tensors in no group.
  /// @throws std::invalid_argument for an unknown name, a bad setting, or a rule whose type or
  /// number of slots is not the group's.
  void set_group(std::string_view name, rule_type const& rule) { set_group<rule_type>(name, rule); }

  /// The same for a group whose rule is of another type.
  template <detail::RuleAmong<typename Resolved::Rules> Rule>
  void set_group(std::string_view name, Rule const& rule) {
    core().step().set_group(Resolved::group(name, rule));
  }

  /// Says whether a tensor takes part in the following steps. One that does not is left alone: no
  /// decay, no change to its slots or step count, and its gradient is neither read nor cleared. A
  /// checkpoint keeps that.
  /// @throws std::invalid_argument for a tensor that is unknown or frozen, or is to take part with
  /// no gradient buffer.
  void set_has_gradient(std::string_view name, bool present) {
    detail::Tensor const& tensor = tensors().all()[tensors().index_of(name)];
    check_can_take_part(tensor, present);
    core().step().set_gradient(segment_of(name), present ? tensor.grads : nullptr);
    core().step().history().note_choice(tensors().index_of(name), present);
  }

  /// Takes the addresses of `params`, which must otherwise equal the first list, and keeps all
  /// state. Weights with no fp32 master must have been copied there. Tensors take part if they now
  /// have a gradient. May wait.
  /// @throws std::invalid_argument for another model, or memory that the back end cannot use.
  /// Nothing changes then.
  void rebind(Parameters<T> const& params) {
    tensors().check_same_model(tensors_of(params));
    core().rebind(tensors_of(params));
  }

  /// Call it after writing to 16-bit weights, or the next update puts the old values back. A master
  /// that still rounds to its weight is kept, and the others become their weights. fp8 copies
  /// are written afresh, so call it after writing to fp32 weights that have one, too.
  void refresh_masters() { core().refresh_masters(); }

  /// The same for one tensor.
  /// @throws std::invalid_argument for an unknown name.
  void refresh_master(std::string_view name) { core().refresh_master(tensors().index_of(name)); }

  /// A tensor's fp8 copy, at addresses that never change. Does not wait.
  /// @throws std::invalid_argument for a tensor that is unknown or has no copy.
  [[nodiscard]] Fp8Weights fp8_weights(std::string_view name) const {
    detail::CopyArrays const& copy = segment_of(name).copy;
    return fp8_weights_of(tensors().all()[tensors().index_of(name)], copy.codes, copy.block_scales,
                          core().step().layout().fp8.scales);
  }

  /// A declared scale, at addresses that never change. Casts under it count towards the next step,
  /// so give an evaluation's null `counts`. Does not wait.
  /// @throws std::invalid_argument if the model has no such scale.
  template <Fp8Type Code>
  [[nodiscard]] DelayedScale<Code> fp8_scale(ScaleId<Code> id) const {
    std::int32_t const number = tensors().number_of(id);
    detail::ScaleTable const& table = core().step().layout().fp8;
    return {table.scales + number, table.counts + number};
  }

  /// The last step's statistics of one tensor, as stored: they still carry the loss scale.
  /// @returns zeros for a tensor that is frozen or took no part.
  /// @throws std::invalid_argument for an unknown name.
  [[nodiscard]] GradStats grad_stats(std::string_view name) const {
    detail::Segment const* const segment = core().step().find_segment(tensors().index_of(name));
    if (segment == nullptr) return {};
    return detail::summarise(core().step().record_of(*segment), segment->origin);
  }

  /// Turns the measuring of `norms` on or off. While it is on, an fp32 copy of the weights is held
  /// and each step makes three more passes over them. It waits, and changes no result. A CUDA graph
  /// that was captured while it was on must not be replayed once it is off.
  void track_norms(bool on = true) { front_->track_norms(on); }

  /// The norms of the weights, and of the last step's update, for each tensor that is not frozen.
  /// @throws std::invalid_argument unless `track_norms` is on.
  [[nodiscard]] std::vector<TensorNorms> norms() const { return front_->norms(); }

  /// A host copy of a tensor's full-precision weights.
  /// @throws std::invalid_argument for a tensor that is unknown or frozen.
  [[nodiscard]] std::vector<float> master(std::string_view name) const {
    return copy_out(segment_of(name), detail::Field::weights());
  }

  /// A host copy of a tensor's `WeightAverage`.
  /// @throws std::invalid_argument as `master` does, and if the optimizer keeps none.
  [[nodiscard]] std::vector<float> average(std::string_view name) const {
    detail::require_average(core().step().format().has_average, "average");
    return copy_out(segment_of(name), detail::Field::average());
  }

  /// A host copy of one of a tensor's slots: for Adam, 0 is the first moment and 1 the second.
  /// @throws std::invalid_argument as `master` does, and for a slot that its rule lacks.
  [[nodiscard]] std::vector<float> slot(std::string_view name, int index) const {
    detail::Segment const& segment = segment_of(name);
    core().step().groups().check_slot(name, static_cast<std::size_t>(segment.tensor), index);
    return copy_out(segment, {index});
  }

  /// Calls `visit` with every array that steps change, other than the user's own. Does not wait.
  /// The bytes suit an in-memory snapshot, and but for "progress", which has padding, a digest.
  /// They are no storage format, and hold no settings, such as the rate given to `set_lr`.
  template <std::invocable<StateArray const&> Visitor>
  void visit_state(Visitor visit) const {
    core().step().visit_state(std::move(visit));
  }

  /// The bytes of the optimizer's one allocation. Probes and snapshots have their own.
  [[nodiscard]] std::size_t state_bytes() const { return core().step().bytes(); }

 private:
  [[nodiscard]] Core& core() const { return front_->core(); }
  [[nodiscard]] detail::TensorList const& tensors() const { return core().step().tensors(); }

  friend std::unique_ptr<detail::RunState> run_state(Optimizer& opt) { return opt.front_->state(); }

  [[nodiscard]] detail::Segment const& segment_of(std::string_view name) const {
    detail::Segment const* const segment = core().step().find_segment(tensors().index_of(name));
    if (segment == nullptr) detail::refuse("'", name, "' is frozen, so it has no state");
    return *segment;
  }

  [[nodiscard]] std::vector<float> copy_out(detail::Segment const& segment,
                                            detail::Field field) const {
    std::vector<float> values = detail::host_floats(segment.count);
    read_field(core().device(), core().step().slice(segment), field, values);
    return values;
  }

  std::unique_ptr<FrontEnd> front_;
};

template <Backend B, Element T, class... Settings>
Optimizer(B, Parameters<T> const&, Settings...) -> Optimizer<B, T, Settings...>;

/// The bytes that an `Optimizer` with these arguments allocates on either back end. Allocates none.
template <Element T, class... Settings>
std::size_t state_bytes(Parameters<T> const& params, Settings const&... settings) {
  typename detail::Resolve<T, Settings...>::type const policies(settings...);
  detail::TensorList const& tensors = tensors_of(params);
  detail::GroupTable const groups(tensors, policies.settings.groups);
  return detail::StepLayout::bytes(policies.settings, groups, tensors,
                                   detail::whole_segments(tensors));
}

}  // namespace keel
