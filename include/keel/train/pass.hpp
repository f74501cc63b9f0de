#pragma once

#include <cstddef>
#include <memory>
#include <string_view>
#include <utility>

#include <keel/core/parameters.hpp>
#include <keel/policy/detail/decide.hpp>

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
  virtual void* grad(std::size_t tensor, DType type) = 0;
  virtual void mark_unused(std::size_t tensor) = 0;
  virtual void finish(Number loss) = 0;
  [[nodiscard]] virtual std::size_t index_of(std::string_view name) const = 0;
};

/// The accessors of a pass and of its scopes. They give the root unit's tensors and the open
/// unit's.
class TensorAccess {
 public:
  /// A tensor's weights, until its unit's scope ends.
  /// @throws std::invalid_argument outside a scope of its unit, or for another type than its own.
  template <Element T>
  [[nodiscard]] T const* weights(Param<T> tensor) const {
    return static_cast<T const*>(driver_->weights(tensor.index, dtype_of<T>));
  }

  /// The same by name. `T` must be the type of its weights.
  template <Element T>
  [[nodiscard]] T const* weights(std::string_view name) const {
    return weights(Param<T>{driver_->index_of(name)});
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
    return grad(Param<T>{driver_->index_of(name)});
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
  void mark_unused(std::string_view name) const { driver_->mark_unused(driver_->index_of(name)); }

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
