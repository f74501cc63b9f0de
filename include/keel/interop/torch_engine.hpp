#pragma once

#include <concepts>
#include <cstdint>
#include <memory>

#include <keel/interop/detail/torch_model.hpp>
#include <keel/train/engine.hpp>

namespace keel {

/// An `Engine` over a module's parameters, under `Replicated` or `Zero1`. It takes the place of a
/// data-parallel wrapper, a gradient scaler and an optimizer. The module's buffers stay each rank's
/// own.
///
/// It also has all other members of `Engine`, but for `initialize`, `begin`, `rebind`,
/// `refresh_master`, `set_has_gradient`, `loss_scale_ptr`, `cross_check`, `average` and those for
/// CUDA graphs.
template <Backend B, Element T, class... Policies>
class TorchEngine : detail::TorchModel<B, T>, Engine<B, T, Policies...> {
  using Model = detail::TorchModel<B, T>;
  using Base = Engine<B, T, Policies...>;
  using Which = typename Model::Which;
  static_assert(detail::TakesPolicies<Policies...>::value);

 public:
  /// Collective. Takes the settings that `Engine` does, and gives every rank rank 0's parameters.
  /// Frees any gradients that the module has.
  /// @throws std::invalid_argument as `Engine` and `TorchOptimizer` do.
  template <class... Settings>
  TorchEngine(B backend, TorchParameters<T> const& params, Settings const&... settings)
      : Model(backend, params),
        Base(backend, Model::list(), settings...),
        offloads_(detail::pick<detail::Kind::sharding>(settings..., Replicated{}).offload) {
    Model::give_back(Which::all);
    Model::free_gradients();
  }

  /// Runs the backward pass of a micro-batch's mean `loss` over `tokens` terms, under the loss
  /// scale, and adds its gradients to the update. It leaves them zero, so no `zero_grad` is needed.
  /// A parameter that no pass on any rank reaches is left alone by that update.
  /// @throws std::invalid_argument if `loss` is not one number, or as `step_async` does. Whatever
  /// the backward pass throws abandons the update.
  void backward(MicroBatch const& batch, std::int64_t tokens, at::Tensor const& loss) {
    backward(batch, static_cast<double>(tokens), loss);
  }

  /// The same for a weighted mean, given the sum of its weights.
  template <LossWeight W>
  void backward(MicroBatch const& batch, W const& weight, at::Tensor const& loss) {
    at::Tensor const value = Model::as_float(loss);
    require_unwritten();
    // First, because rounds that this rank has left out run here, and clear the gradients.
    Model::device().follow();
    Pass const pass = Base::begin(batch, weight);
    Model::device().lead();
    try {
      if (static_cast<double>(weight) > 0) Model::scale(loss, Base::loss_scale_ptr()).backward();
      Model::gather(Which::trained);
    } catch (...) {
      Model::free_gradients();  // The engine clears only those that it has been told of.
      throw;
    }
    Model::in_order([&] {
      Model::rebind(base());
      for (detail::TorchEntry const& entry : Model::entries())
        if (!entry.used()) pass.mark_unused(entry.name());
      pass.finish(value.const_data_ptr<float>());
    });
    for (detail::TorchEntry const& entry : Model::entries()) entry.clear_original();
    for (detail::TorchEntry& entry : Model::entries()) entry.note_cleared();
  }

  /// Collective. As `Engine::step_async`.
  /// @throws std::invalid_argument if a weight with a master was written to; see `refresh_masters`.
  void step_async() {
    update([&] { Base::step_async(); });
  }

  /// Collective. The same, but waits for this step and returns its report.
  StepReport step() {
    StepReport last;
    update([&] { last = Base::step(); });
    return last;
  }

  /// Collective. As `Engine::meet`.
  Meeting meet() {
    Meeting last;
    update([&] { last = Base::meet(); });
    return last;
  }

  /// Collective. After writing to parameters: gives all ranks rank 0's, and resets the masters of
  /// what has changed.
  void refresh_masters() {
    Model::gather(Which::all);
    Model::updating(Which::all, [&] {
      Model::rebind(base());
      Base::refresh_masters();
    });
  }

  using Base::abandon_update, Base::at_meeting, Base::attempts, Base::clear_error, Base::digest,
      Base::done, Base::evaluate, Base::grad_stats, Base::loss_scale, Base::lr, Base::master,
      Base::micro_batches, Base::norms, Base::probes, Base::rank, Base::report, Base::request_stop,
      Base::set_group, Base::set_lr, Base::slot, Base::start_decay, Base::track_norms,
      Base::updates, Base::warnings, Base::window, Base::world;

 private:
  Base& base() { return *this; }

  /// Ranks could not agree on a refresh without a collective in every step.
  void require_unwritten() {
    for (detail::TorchEntry const& entry : Model::entries()) {
      bool const has_master = offloads_ || entry.parameter.scalar_type() != at::kFloat;
      if (entry.options.frozen || !has_master || !entry.written()) continue;
      detail::refuse("'", entry.name(),
                     "' has been written to, which the next update would undo; "
                     "call refresh_masters on every rank");
    }
  }

  template <std::invocable Work>
  void update(Work work) {
    require_unwritten();
    Model::gather(Which::trained);
    Model::updating(Which::trained, [&] {
      Model::rebind(base());
      work();
    });
  }

  friend std::unique_ptr<detail::RunState> run_state(TorchEngine& engine) {
    engine.require_unwritten();
    engine.Model::gather(Which::all);
    engine.Model::in_order([&] { engine.Model::rebind(engine.base()); });
    auto state = run_state(engine.base());
    state->finds_gradients = true;
    state->owner = static_cast<Model*>(&engine);
    state->after_load = [](void* model) { static_cast<Model*>(model)->give_back(Which::all); };
    return state;
  }

  bool offloads_;
};

template <Backend B, Element T, class... Settings>
TorchEngine(B, TorchParameters<T> const&, Settings...) -> TorchEngine<B, T, Settings...>;

}  // namespace keel
