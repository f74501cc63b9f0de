#pragma once

#include <torch/types.h>

#include <concepts>
#include <string_view>
#include <utility>

#include <keel/core/parameters.hpp>

namespace keel::detail {

template <Element T>
inline constexpr at::ScalarType torch_type = dtype_of<T> == DType::f32   ? at::kFloat
                                             : dtype_of<T> == DType::f16 ? at::kHalf
                                                                         : at::kBFloat16;

template <Element T>
bool has_element_of(at::Tensor const& tensor) {
  return tensor.scalar_type() == at::kFloat || tensor.scalar_type() == torch_type<T>;
}

/// Refuses a tensor that an optimizer for `T` on `device` cannot work on.
template <Element T>
void check_torch_tensor(std::string_view role, std::string_view name, at::Tensor const& tensor,
                        c10::Device device) {
  if (tensor.layout() != at::kStrided)
    refuse(role, " '", name, "' has the layout ", c10::str(tensor.layout()), ", and is not dense");
  if (tensor.device() != device)
    refuse(role, " '", name, "' is on ", tensor.device().str(), ", not on ", device.str());
  if (!has_element_of<T>(tensor)) {
    refuse(role, " '", name, "' is ", c10::toString(tensor.scalar_type()),
           ", but these TorchParameters take ", c10::toString(torch_type<T>),
           dtype_of<T> == DType::f32 ? "" : " and Float",
           "; name the model's one 16-bit type, as in TorchParameters<at::Half>");
  }
}

/// The array through which keel reaches a tensor: its own memory, or where that is not contiguous,
/// a copy. Elements then have one order, in checkpoints too, whatever the strides.
class FlatArray {
 public:
  /// Follows a tensor, which may be undefined. Returns whether the array's address or type changed.
  bool take(at::Tensor const& tensor) {
    bool const copy = tensor.defined() && !tensor.is_contiguous();
    if (!copy) {
      array_ = tensor.defined() ? tensor.detach() : tensor;
    } else if (copied_ && array_.sizes() == tensor.sizes() && array_.dtype() == tensor.dtype()) {
      array_.copy_(tensor.detach());
    } else {
      array_ = tensor.detach().contiguous();
    }
    copied_ = copy;
    Place const now = array_.defined() ? Place{array_.data_ptr(), array_.scalar_type()} : Place{};
    return std::exchange(place_, now) != now;
  }

  /// Brings what keel has written to the tensor.
  void give(at::Tensor const& tensor) const {
    if (copied_) tensor.detach().copy_(array_);
  }

  /// Lets the tensor's own memory be freed. The address is kept only to be compared.
  void release() {
    if (!copied_) array_.reset();
  }

  [[nodiscard]] bool copied() const { return copied_; }
  [[nodiscard]] at::Tensor const& tensor() const { return array_; }

  /// Calls `f` with the address, as a `T*` or a `float*`.
  template <Element T, std::invocable<float*> F>
  void visit(F f) const {
    place_.type == at::kFloat ? f(static_cast<float*>(place_.data))
                              : f(static_cast<T*>(place_.data));
  }

 private:
  struct Place {
    void* data = nullptr;
    at::ScalarType type = at::kFloat;

    friend bool operator==(Place const&, Place const&) = default;
  };

  at::Tensor array_;
  Place place_;
  bool copied_ = false;
};

}  // namespace keel::detail
