#pragma once

#include <concepts>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include <keel/interop/detail/torch_archive.hpp>
#include <keel/interop/detail/torch_model.hpp>
#include <keel/train/optimizer.hpp>

namespace keel {

/// An `Optimizer` over a module's parameters: gradient scaler, clipping and fused update in one.
///
/// Each step finds the gradients anew, so they may be absent or reallocated, and notices weights
/// that LibTorch has written to or moved. On CUDA its work is in order with the current stream.
///
/// It also has these members of `Optimizer`: `report`, `clear_error`, `loss_scale`, `attempts`,
/// `updates`, `lr`, `set_lr`, `set_group`, `probes`, `grad_stats`, `track_norms`, `norms`,
/// `master`, `slot` and `state_bytes`.
template <Backend B, Element T, class... Policies>
class TorchOptimizer : detail::TorchModel<B, T>, Optimizer<B, T, Policies...> {
  using Model = detail::TorchModel<B, T>;
  using Base = Optimizer<B, T, Policies...>;
  using Which = typename Model::Which;
  static_assert(detail::TakesPolicies<Policies...>::value);

 public:
  /// Takes the settings that `Optimizer` does. Move the module to its device and type first.
  /// @throws std::invalid_argument naming a parameter of another type, device or layout.
  template <class... Settings>
  TorchOptimizer(B backend, TorchParameters<T> const& params, Settings const&... settings)
      : Model(backend, params),
        Base(backend, Model::list(), settings...),
        zeroes_(detail::pick<detail::Kind::options>(settings..., Options{}).zero_grads) {
    Model::give_back(Which::trained);
  }

  /// The loss times the loss scale, on which to call `backward`. Does not wait.
  /// @throws std::invalid_argument if it is undefined.
  [[nodiscard]] at::Tensor scale(at::Tensor const& loss) const {
    return Model::scale(loss, Base::loss_scale_ptr());
  }

  /// Takes a step and returns its report. `loss` is the unscaled loss, and may be left out.
  /// @throws TrainingError as `report` does.
  StepReport step(at::Tensor const& loss = {}) {
    step_async(loss);
    return Base::report();
  }

  /// Enqueues a step. Gradients stay as they are, scaled, unless `Options` has `zero_grads`.
  /// @throws std::invalid_argument if `loss` is not one number, for a gradient of another shape,
  /// type or device, or for a parameter that was frozen at construction and is not now.
  void step_async(at::Tensor const& loss = {}) {
    at::Tensor const value = loss.defined() ? Model::as_float(loss) : loss;
    Model::gather(Which::trained);
    Model::updating(Which::trained, [&] {
      follow_model();
      Base::step_async(value.defined() ? Number(value.const_data_ptr<float>()) : Number());
    });
    for (detail::TorchEntry& entry : Model::entries()) {
      if (zeroes_) entry.clear_original();
      entry.grad.release();
    }
  }

  /// Frees the gradients, as LibTorch's optimizers do.
  void zero_grad() { Model::free_gradients(); }

  /// As `Optimizer::refresh_masters`. Needed only after a write that LibTorch does not count:
  /// one through `data()` or a pointer.
  void refresh_masters() {
    Model::gather(Which::trained);
    Model::updating(Which::trained, [&] {
      Model::rebind(base());
      Base::refresh_masters();
    });
  }

  /// Writes masters, slots, step counts and the policies' state, as `torch::save` does. Waits.
  void save(torch::serialize::OutputArchive& archive) {
    detail::write_archive(*run_state(*this), archive);
  }

  /// Reads them back, as `torch::load` does, and sets the trained weights from the masters. Returns
  /// a note for each policy that starts fresh and each setting that differs.
  /// @throws std::invalid_argument for the state of another model or rule. Nothing has changed
  /// then.
  std::vector<std::string> load(torch::serialize::InputArchive& archive) {
    return notes_ = detail::read_archive(*run_state(*this), archive);
  }

  /// What the last `load` returned, which `torch::load` does not pass on.
  [[nodiscard]] std::vector<std::string> const& load_notes() const { return notes_; }

  using Base::attempts, Base::clear_error, Base::grad_stats, Base::loss_scale, Base::lr,
      Base::master, Base::norms, Base::probes, Base::report, Base::set_batch, Base::set_group,
      Base::set_lr, Base::slot, Base::start_decay, Base::state_bytes, Base::track_norms,
      Base::updates;

 private:
  Base& base() { return *this; }

  /// Weights that still round from their masters keep the masters' low bits.
  void follow_model() {
    Model::rebind(base());
    using State = typename detail::Find<detail::Kind::state, Policies..., Fp32State>::type;
    for (detail::TorchEntry const& entry : Model::entries()) {
      at::Tensor const& weights = entry.weights.tensor();
      if (entry.options.frozen || weights.scalar_type() == at::kFloat || !entry.written()) continue;
      // Under any other storage the weights are part of their masters, and cannot be compared.
      if (!std::same_as<typename State::template Master<T>, float>) {
        if (!std::is_void_v<typename State::template Master<T>>) Base::refresh_master(entry.name());
        continue;
      }
      std::vector<float> values = Base::master(entry.name());
      at::Tensor const precise = at::from_blob(values.data(), weights.sizes(), at::kFloat);
      if (!precise.to(weights.options()).equal(weights)) Base::refresh_master(entry.name());
    }
  }

  friend std::unique_ptr<detail::RunState> run_state(TorchOptimizer& opt) {
    opt.Model::gather(Which::all);
    opt.Model::in_order([&] { opt.follow_model(); });
    auto state = run_state(opt.base());
    state->finds_gradients = true;
    state->owner = static_cast<Model*>(&opt);
    state->after_load = [](void* model) { static_cast<Model*>(model)->give_back(Which::all); };
    return state;
  }

  // `torch::save` takes a const reference, but saving changes nothing that a caller can see.
  friend torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                                     TorchOptimizer const& opt) {
    const_cast<TorchOptimizer&>(opt).save(archive);
    return archive;
  }

  friend torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                                    TorchOptimizer& opt) {
    opt.load(archive);
    return archive;
  }

  bool zeroes_;
  std::vector<std::string> notes_;
};

template <Backend B, Element T, class... Settings>
TorchOptimizer(B, TorchParameters<T> const&, Settings...) -> TorchOptimizer<B, T, Settings...>;

}  // namespace keel
