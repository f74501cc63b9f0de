#pragma once

#include <concepts>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include <keel/math/detail/step/transfer.hpp>
#include <keel/ops/call.hpp>

// On CUDA these functions only enqueue. The flat forms allocate nothing and can be captured.
namespace keel {
namespace detail {

template <Backend B, Element To, Element From>
Transfer checked_transfer(CallCheck<B>& check, std::size_t tensor, To* to, From const* from,
                          std::int64_t count) {
  check.writes("destination", tensor, to, count);
  check.reads("source", tensor, from, count);
  return {{count}, to, from};
}

template <Backend B, RowOp Op, Element To, Element From>
void transfer(B backend, std::string_view function, Op op, To* to, From const* from,
              std::int64_t count) {
  Device<B> const device(backend);
  CallCheck check(device, function, 1);
  Transfer row = checked_transfer(check, 0, to, from, count);
  check.finish();
  device.elementwise(CallTable(device, std::span<Transfer>(&row, 1)).get(), op, nullptr);
}

template <Backend B, RowOp Op, TensorRange To, TensorRange From>
void transfer(B backend, std::string_view function, Op op, To& to, From const& from) {
  if (std::ranges::size(to) != std::ranges::size(from)) {
    refuse(function, " has ", std::ranges::size(to), " destinations for ", std::ranges::size(from),
           " sources");
  }
  Device<B> const device(backend);
  CallCheck check(device, function, std::ranges::size(to));
  std::vector<Transfer> rows;
  auto source = std::ranges::begin(from);
  for (auto&& destination : to) {
    std::int64_t const count = std::ranges::ssize(*source);
    if (std::ranges::ssize(destination) != count) {
      refuse(function, "'s destination ", rows.size(), " has ", std::ranges::size(destination),
             " elements, but its source has ", count);
    }
    rows.push_back(checked_transfer(check, rows.size(), std::ranges::data(destination),
                                    std::ranges::data(*source), count));
    ++source;
  }
  check.finish();
  device.elementwise(CallTable(device, std::span(rows)).get(), op, nullptr);
}

template <Element From>
Accumulate<Native<From>> accumulate_op(double weight) {
  check_setting("accumulate's weight", weight, math::is_finite(static_cast<float>(weight)),
                "a finite float");
  return {static_cast<float>(weight)};
}

}  // namespace detail

/// to[i] = from[i], rounded to nearest even. A value past the range of `To` becomes infinite.
/// @throws std::invalid_argument for a bad array. `to` and `from` may not overlap.
template <Backend B, Element To, Element From>
void cast(B backend, To* to, From const* from, std::int64_t count) {
  using namespace detail;
  transfer(backend, "cast", Cast<Native<To>, Native<From>>{}, to, from, count);
}

/// The same for many tensors, in one launch.
/// @throws std::invalid_argument also if the lists, or a pair of tensors, differ in length.
template <Backend B, TensorRange To, TensorRange From>
void cast(B backend, To&& to, From const& from) {
  using namespace detail;
  transfer(backend, "cast", Cast<Native<ElementIn<To>>, Native<ElementIn<From>>>{}, to, from);
}

/// sum[i] += weight * values[i], in fp32 and rounded once.
/// @throws std::invalid_argument for a bad array, or a `weight` that is not a finite float.
template <Backend B, Element From>
void accumulate(B backend, float* sum, From const* values, std::int64_t count, double weight = 1) {
  detail::transfer(backend, "accumulate", detail::accumulate_op<From>(weight), sum, values, count);
}

/// The same for many tensors, in one launch. The lists must pair up, as for `cast`.
template <Backend B, TensorRange To, TensorRange From>
  requires std::same_as<detail::ElementIn<To>, float>
void accumulate(B backend, To&& sums, From const& values, double weight = 1) {
  using namespace detail;
  transfer(backend, "accumulate", accumulate_op<ElementIn<From>>(weight), sums, values);
}

}  // namespace keel
