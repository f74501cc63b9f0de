#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include <keel/core/parameters.hpp>
#include <keel/policy/detail/delayed_scales.hpp>

namespace keel {
namespace detail {

/// What a `Pass` drives. It is an interface so that a model need not know the engine's type.
class PassDriver {
 public:
  PassDriver() = default;
  PassDriver(PassDriver const&) = delete;
  PassDriver& operator=(PassDriver const&) = delete;
  virtual ~PassDriver() = default;

  virtual void open(std::string_view unit, bool backward) = 0;
  virtual void close() noexcept = 0;
  virtual void const* weights(std::size_t tensor, DType type) = 0;
  virtual Fp8Weights fp8_weights(std::size_t tensor) = 0;
  [[nodiscard]] virtual ScaleArrays scales() const = 0;  ///< With no counts where none are kept.
  [[nodiscard]] virtual TensorList const& list() const = 0;
  virtual void* grad(std::size_t tensor, DType type) = 0;
  virtual void mark_unused(std::size_t tensor) = 0;
  virtual void finish(Number loss) = 0;
};

/// The accessors of a pass and of its scopes. They give the root unit's tensors and the open
/// unit's.
class TensorAccess {
 public:
  /// A tensor's weights, until its unit's scope ends.
  /// @throws std::invalid_argument outside a scope of its unit, for another type than its own, or
  /// if only its fp8 copy is lent.
  template <Element T>
  [[nodiscard]] T const* weights(Param<T> tensor) const {
    return static_cast<T const*>(driver_->weights(tensor.index, dtype_of<T>));
  }

  /// The same by name. `T` must be the type of its weights.
  template <Element T>
  [[nodiscard]] T const* weights(std::string_view name) const {
    return weights(Param<T>{driver_->list().index_of(name)});
  }

  /// A tensor's fp8 copy, for as long.
  /// @throws std::invalid_argument outside a scope of its unit, or if it has none.
  template <Element T>
  [[nodiscard]] Fp8Weights fp8_weights(Param<T> tensor) const {
    return driver_->fp8_weights(tensor.index);
  }

  /// The same by name.
  [[nodiscard]] Fp8Weights fp8_weights(std::string_view name) const {
    return driver_->fp8_weights(driver_->list().index_of(name));
  }

  /// A declared scale, which is the same on all ranks and through an update. Casts under it count
  /// towards the step, unless the pass is an evaluation or has no tokens.
  /// @throws std::invalid_argument if the model has no such scale.
  template <Fp8Type Code>
  [[nodiscard]] DelayedScale<Code> fp8_scale(ScaleId<Code> id) const {
    std::int32_t const number = driver_->list().number_of(id);
    ScaleArrays const all = driver_->scales();
    return {all.scales + number, all.counts != nullptr ? all.counts + number : nullptr};
  }

  /// A tensor's gradient buffer, zero when its scope opens; null if the tensor is frozen. Asking
  /// for it is what says that the tensor has a gradient in this pass.
  /// @throws std::invalid_argument outside its unit's backward scope, or for another type than its
  /// own.
  template <Element T>
  [[nodiscard]] T* grad(Param<T> tensor) const {
    return static_cast<T*>(driver_->grad(tensor.index, dtype_of<T>));
  }

  /// The same by name. `T` must be the type of its gradient.
  template <Element T>
  [[nodiscard]] T* grad(std::string_view name) const {
    return grad(Param<T>{driver_->list().index_of(name)});
  }

  TensorAccess(TensorAccess const&) = delete;
  TensorAccess& operator=(TensorAccess const&) = delete;

 protected:
  explicit TensorAccess(PassDriver& driver) : driver_(&driver) {}
  ~TensorAccess() = default;

  PassDriver* driver_;
};

}  // namespace detail

/// Lends a unit's tensors for as long as it lives. On CUDA, queue their use on the engine's stream.
class [[nodiscard]] UnitScope : public detail::TensorAccess {
 public:
  ~UnitScope() { driver_->close(); }

 private:
  friend class Pass;
  using TensorAccess::TensorAccess;
};

/// One micro-batch's forward and backward pass, or an evaluation's forward pass.
///
/// Units open one at a time, in declared order and then in reverse; any may be left out. The root
/// unit is open throughout. A training pass that ends without `finish`, as by an exception,
/// abandons its update.
class [[nodiscard]] Pass : public detail::TensorAccess {
 public:
  /// For the engine: a pass comes from `Engine::begin` or `Engine::evaluate`.
  Pass(detail::PassDriver& driver, float const* loss_scale, bool training,
       std::shared_ptr<void> lease = {})
      : TensorAccess(driver),
        loss_scale_(loss_scale),
        training_(training),
        lease_(std::move(lease)) {}

  /// Lends a unit's weights. Inside that unit's backward scope it may be opened again, to
  /// recompute. Going back to an earlier unit starts the next of `Options::forward_passes`.
  /// @throws std::invalid_argument for a unit that is unknown or out of order, or while another's
  /// scope is open.
  UnitScope forward(std::string_view unit) const { return open(unit, false); }

  /// Lends a unit's weights and its gradient buffers.
  /// @throws std::invalid_argument as `forward` does, and in an evaluation.
  UnitScope backward(std::string_view unit) const { return open(unit, true); }

  /// False in an evaluation, which has no backward pass.
  [[nodiscard]] bool training() const { return training_; }

  /// The loss scale in the back end's memory. Gradients are of the micro-batch's mean loss times
  /// it.
  [[nodiscard]] float const* loss_scale_ptr() const { return loss_scale_; }

  /// Says that a borrowed tensor got no gradient in this pass, and that its buffer is still zero.
  void mark_unused(std::string_view name) const {
    driver_->mark_unused(driver_->list().index_of(name));
  }

  /// Ends a training pass with its mean loss, unscaled. Borrowed gradients are left zeroed.
  /// @throws std::invalid_argument while a scope is open, a second time, or in an evaluation.
  void finish(Number loss) const { driver_->finish(loss); }

 private:
  UnitScope open(std::string_view unit, bool backward) const {
    driver_->open(unit, backward);
    return UnitScope(*driver_);  // NOLINT(modernize-return-braced-init-list): explicit.
  }

  float const* loss_scale_;
  bool training_;
  /// Its release tells the engine. A destructor could not, as the engine may have gone first.
  std::shared_ptr<void> lease_;
};

}  // namespace keel
