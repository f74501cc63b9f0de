#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include <keel/core/shape.hpp>
#include <keel/math/detail/layers/rows.hpp>
#include <keel/ops/call.hpp>

namespace keel::detail {

/// A back end whose layer kernels have been included: see `layers.hpp` and `layers.cuh`.
template <class B>
concept LayerBackend = Backend<B> && requires { RowLoop<B>::on_host; };

template <Element T>
Native<T>* native(T* data) {
  return reinterpret_cast<Native<T>*>(data);
}

template <Element T>
Native<T> const* native(T const* data) {
  return reinterpret_cast<Native<T> const*>(data);
}

inline bool is_positive_float(double value) { return value >= 0x1p-126 && value <= 0x1.fffffep127; }

/// A setting that must be a positive, normal float.
inline float positive_float(std::string_view function, std::string_view name, double value) {
  check_setting(concat(function, "'s ", name), value, is_positive_float(value),
                "positive and within fp32's normal range");
  return static_cast<float>(value);
}

/// The checks and launches of one call of a layer kernel.
template <LayerBackend B>
class LayerCall {
 public:
  LayerCall(B backend, std::string_view function)
      : function_(function), device_(backend), check_(device_, function, 1) {}
  LayerCall(LayerCall const&) = delete;
  LayerCall& operator=(LayerCall const&) = delete;

  [[nodiscard]] std::string_view function() const { return function_; }
  [[nodiscard]] Device<B> const& device() const { return device_; }

  /// The number of elements in a shape whose last dimension is the row.
  [[nodiscard]] std::int64_t count(Shape const& shape) const {
    std::int64_t const elements = checked_count(function_, shape);
    if (shape.dims.back() > max_columns) {
      refuse(function_, " takes rows of at most 2^30 elements, not ", shape.dims.back());
    }
    return elements;
  }

  template <Element T>
  void reads(std::string_view role, T const* data, std::int64_t count) {
    check_.reads(role, 0, data, count);
  }

  template <Element T>
  void writes(std::string_view role, T* data, std::int64_t count) {
    check_.writes(role, 0, data, count);
  }

  /// An input that the output may replace exactly, element for element.
  template <Element T, Element Out>
  void reads_or_shares(std::string_view role, T const* data, Out const* out, std::int64_t count) {
    bool const shared = sizeof(T) == sizeof(Out) && static_cast<void const*>(data) == out;
    if (!shared) reads(role, data, count);
  }

  [[nodiscard]] CallCheck<B>& check() { return check_; }

  /// Nothing runs until all that was declared has passed.
  template <TeamOp Op>
  void run(Op const& op, RowPlan plan) const {
    check_.finish();
    if (plan.items > 0) RowLoop<B>::run(device_, op, plan);
  }

 private:
  std::string_view function_;
  Device<B> device_;
  CallCheck<B> check_;
};

}  // namespace keel::detail
