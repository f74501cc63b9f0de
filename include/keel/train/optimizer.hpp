#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include <keel/train/cross_check.hpp>
#include <keel/train/detail/step/extras.hpp>
#include <keel/train/detail/step/peers.hpp>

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
  using Resolved = typename detail::Resolve<Policies...>::type;
  using Step = detail::Step<B, detail::Native<T>, Resolved>;
  static constexpr bool shared = detail::count_kind<detail::Kind::communicator, Policies...> > 0;
  using Peers = std::conditional_t<shared, std::unique_ptr<detail::Peers<B>>, detail::NoState>;
  using Extras = detail::Extras<B, Policies...>;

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
      : peers_(join(backend, settings...)), step_(build(backend, tensors_of(params), settings...)) {
    step_.publish_bound(rank());
    step_.refresh_masters();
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
  void step_async(Number loss = {}) {
    recovering([&] { enqueue(loss); });
  }

  /// Takes a step, and takes it also on a host copy with one thread and no SIMD. Lists what differs
  /// by as much as a bit, which should be nothing. Slow, and needs the memory for that copy.
  [[nodiscard]] std::vector<Difference> cross_check(Number loss = {})
    requires(!shared)
  {
    loss.check(step_.device(), "the loss");
    std::vector<Difference> found;
    recovering([&] {
      detail::Reference<detail::Native<T>, Resolved> reference(step_);
      reference.take(step_.device(), loss);
      enqueue(loss);
      found = reference.differences(step_);
    });
    return found;
  }

  /// The optimizer's `Probes`, or `NoProbes` if its policies have no `Probing`. What they record
  /// counts towards the next step.
  [[nodiscard]] auto& probes() { return extras_.probes(); }

  /// Waits for the last step and returns its report.
  ///
  /// @throws TrainingError if that step or an earlier one ended the run. Steps after that one
  /// change nothing until `clear_error`.
  [[nodiscard]] StepReport report() const {
    StepReport report = step_.describe(settled(), rank());
    if (report.fatal) throw TrainingError(report);
    return report;
  }

  /// Lets the run go on after a `TrainingError`, with a fresh skip budget. Waits.
  void clear_error() { step_.clear_error(); }

  /// The number by which to multiply the next loss.
  [[nodiscard]] float loss_scale() const { return step_.progress().outcome.next_loss_scale; }

  /// The same number in the back end's memory, at an address that never changes. Does not wait.
  [[nodiscard]] float const* loss_scale_ptr() const { return step_.loss_scale_ptr(); }

  /// Steps taken, applied or not. Throws as `report` does, so that a loop on it ends.
  [[nodiscard]] std::int64_t attempts() const {
    StepReport const last = report();
    return last.attempts - (last.retry() ? 1 : 0);
  }

  /// Steps applied. Throws as `report` does.
  [[nodiscard]] std::int64_t updates() const { return report().updates; }

  /// Replaces the rule's `lr` from the next step on. Groups keep their proportion to it, and the
  /// schedule still multiplies it. A pointer is read by every later step, and must outlive them.
  void set_lr(Number lr) {
    lr.check(step_.device(), "set_lr's rate");
    step_.set_rate(lr);
  }

  /// Replaces a group's settings. The empty name stands for the tensors in no group.
  void set_group(std::string_view name, rule_type const& rule) { step_.set_group(name, rule); }

  /// Says whether a tensor takes part in the following steps. One that does not is left alone: no
  /// decay, no change to its slots or step count, and its gradient is neither read nor cleared.
  void set_has_gradient(std::string_view name, bool present) {
    std::size_t const index = tensors().index_of(name);
    void* const grads = present ? tensors().all()[index].grads : nullptr;
    if (present && grads == nullptr && tensors().all()[index].count > 0) {
      detail::refuse("'", name, "' has no gradient buffer; give it one with rebind");
    }
    step_.set_gradient(segment_of(name), grads);
  }

  /// Takes the addresses of `params`, which must otherwise equal the first list, and keeps all
  /// state. Weights with no fp32 master must have been copied there. Tensors take part if they now
  /// have a gradient. May wait.
  void rebind(Parameters<T> const& params) {
    detail::TensorList const& moved = tensors_of(params);
    tensors().check_same_model(moved);
    check_memory(step_.device(), moved);
    step_.rebind(moved, detail::whole_segments(moved));
    step_.publish_bound(rank());
  }

  /// Copies weights into their masters. Call it after writing to 16-bit weights, or the next update
  /// puts the old values back, or under `RemainderState` the old low bits.
  void refresh_masters() { step_.refresh_masters(); }

  /// The same for one tensor, so that the other masters keep their low bits.
  void refresh_master(std::string_view name) {
    if (auto const* segment = step_.find_segment(tensors().index_of(name))) {
      step_.refresh_master(*segment);
    }
  }

  /// The last step's statistics of one tensor, as stored: they still carry the loss scale.
  [[nodiscard]] GradStats grad_stats(std::string_view name) const {
    detail::Segment const* const segment = step_.find_segment(tensors().index_of(name));
    if (segment == nullptr) return {};
    return detail::summarise(step_.record_of(*segment), segment->origin);
  }

  /// A host copy of a tensor's full-precision weights.
  [[nodiscard]] std::vector<float> master(std::string_view name) const {
    return copy_out(segment_of(name), detail::Field::weights());
  }

  /// A host copy of one of a tensor's slots: for Adam, 0 is the first moment and 1 the second.
  [[nodiscard]] std::vector<float> slot(std::string_view name, int index) const {
    detail::Segment const& segment = segment_of(name);
    step_.groups().check_slot(name, static_cast<std::size_t>(segment.tensor), index);
    return copy_out(segment, {index});
  }

  /// Calls `visit` with every array that steps change, other than the user's own. Does not wait.
  /// The bytes suit an in-memory snapshot, and but for "progress", which has padding, a digest.
  /// They are no storage format, and hold no settings, such as the rate given to `set_lr`.
  template <std::invocable<StateArray const&> Visitor>
  void visit_state(Visitor visit) const {
    step_.visit_state(std::move(visit));
  }

  /// The bytes of the optimizer's one allocation. Probes and snapshots have their own.
  [[nodiscard]] std::size_t state_bytes() const { return step_.bytes(); }

 private:
  [[nodiscard]] detail::TensorList const& tensors() const { return step_.tensors(); }

  void enqueue(Number loss) {
    loss.check(step_.device(), "the loss");
    if constexpr (shared) {
      peers_->decide(step_, loss);
    } else {
      step_.measure(&step_.control()->record);
      step_.decide(loss);
    }
    step_.template update<detail::Native<T>>();
  }

  template <std::invocable TakeStep>
  void recovering(TakeStep take_step) {
    if constexpr (Extras::recovers) {
      if (!extras_.rescuer().enabled() || settled().outcome.fatal) return take_step();
      auto const state = [&] { return run_state(*this); };
      if constexpr (shared) extras_.rescuer().agree_on_loads(step_, peers_->comm());
      extras_.rescuer().before_step(step_, state);
      take_step();
      detail::Progress<Resolved> now = settled();
      extras_.rescuer().after_step(step_, now, step_.describe(now, rank()), state);
    } else {
      take_step();
    }
  }

  /// A rank's own findings are fatal only once all ranks know of them.
  [[nodiscard]] detail::Progress<Resolved> settled() const {
    detail::Progress<Resolved> progress = step_.progress();
    if constexpr (shared) {
      peers_->comm().check();
    } else {
      progress.settle();
    }
    return progress;
  }

  friend std::unique_ptr<detail::RunState> run_state(Optimizer& opt) {
    detail::ProcessGroup<B>* comm = nullptr;
    if constexpr (shared) comm = &opt.peers_->comm();
    return std::make_unique<detail::StepState<B, B, detail::Native<T>, Resolved>>(
        opt.step_.device(), comm, opt.step_);
  }

  static void check_memory(detail::Device<B> const& device, detail::TensorList const& tensors) {
    for (detail::Tensor const& tensor : tensors.all()) {
      if (tensor.options.frozen) continue;
      device.check(tensor.weight_region());
      device.check(tensor.grad_region());
    }
  }

  [[nodiscard]] int rank() const {
    if constexpr (shared) return peers_->comm().rank();
    return -1;
  }

  template <class... Settings>
  static Peers join([[maybe_unused]] B backend, [[maybe_unused]] Settings const&... settings) {
    using detail::count_kind, detail::Kind;
    static_assert(count_kind<Kind::sharding, Policies..., Settings...> +
                          count_kind<Kind::batch_size, Policies..., Settings...> ==
                      0,
                  "keel: an Optimizer has no sharding or batch plan. Use keel::Engine.");
    static_assert(
        shared == (count_kind<Kind::communicator, Settings...> > 0),
        "keel: a communicator must be both in the optimizer's type and among its arguments.");
    if constexpr (shared) {
      return std::make_unique<detail::Peers<B>>(backend, detail::communicator_for<B>(settings...));
    } else {
      return {};
    }
  }

  template <class... Settings>
  Step build(B backend, detail::TensorList const& list, Settings const&... settings) {
    auto const own = [&] {
      detail::Device<B> const device(backend);
      std::vector<detail::Segment> segments = detail::whole_segments(list);
      check_memory(device, list);
      if constexpr (shared) peers_->count_once(list, segments);
      Step step(device, list, std::move(segments), Resolved::from(settings...));
      detail::ProbeFault* first = &step.control()->probe;
      if constexpr (shared) first = peers_->probe_fault();
      auto const bytes = [&] {
        return detail::snapshot_bytes<detail::Native<T>, Resolved>(step.segments(), list,
                                                                   step.groups(), false, 0, 1);
      };
      extras_.build(device, first, step.loss_scale_ptr(), bytes, settings...);
      return step;
    };
    if constexpr (shared) {
      return peers_->build(own, [&] {
        return detail::signature(Resolved::from(settings...)) + Extras::signature(settings...);
      });
    } else {
      return own();
    }
  }

  [[nodiscard]] detail::Segment const& segment_of(std::string_view name) const {
    detail::Segment const* const segment = step_.find_segment(tensors().index_of(name));
    if (segment == nullptr) detail::refuse("'", name, "' is frozen, so it has no state");
    return *segment;
  }

  [[nodiscard]] std::vector<float> copy_out(detail::Segment const& segment,
                                            detail::Field field) const {
    std::vector<float> values(static_cast<std::size_t>(segment.count));
    read_field(step_.device(), step_.slice(segment), field, values);
    return values;
  }

  Peers peers_;
  Extras extras_;  // Before the step, whose construction builds it.
  Step step_;
};

template <Backend B, Element T, class... Settings>
Optimizer(B, Parameters<T> const&, Settings...) -> Optimizer<B, T, Settings...>;

/// The bytes that an `Optimizer` with these arguments allocates on either back end. Allocates none.
template <Element T, class... Settings>
std::size_t state_bytes(Parameters<T> const& params, Settings const&... settings) {
  using Resolved = typename detail::Resolve<Settings...>::type;
  Resolved const policies = Resolved::from(settings...);
  return detail::StepLayout<detail::Native<T>, Resolved>::bytes(
      {tensors_of(params), policies.rule, policies.groups},
      detail::whole_segments(tensors_of(params)));
}

}  // namespace keel
