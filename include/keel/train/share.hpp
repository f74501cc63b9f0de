#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <keel/core/parameters.hpp>
#include <keel/policy/resolve.hpp>

namespace keel::detail {

/// An array of a share. `data` is null where the share has none.
struct ShareArray {
  void* data = nullptr;
  DType type = DType::f32;
};

/// A run of one tensor's elements that this rank holds, with all the state that goes with them.
struct Share {
  std::size_t tensor = 0;
  std::int64_t offset = 0;  ///< In the tensor.
  std::int64_t count = 0;
  bool everywhere = false;  ///< Every rank holds the same, and lists it in the same order.
  bool on_host = false;     ///< In host memory, whatever the back end.
  ShareArray weights;
  ShareArray master;  ///< fp32 for a full copy, and bf16 for remainders.
  std::array<ShareArray, max_slots> slots;

  /// Its elements [first, first + length).
  [[nodiscard]] Share part(std::int64_t first, std::int64_t length) const {
    Share cut = *this;
    cut.offset += first;
    cut.count = length;
    cut.for_each_array([&](ShareArray& array) {
      array.data = static_cast<std::byte*>(array.data) + first * size_of(array.type);
    });
    return cut;
  }

  /// Its elements among those of the whole tensor.
  template <std::floating_point Value>
  [[nodiscard]] std::span<Value> within(std::span<Value> whole) const {
    return whole.subspan(static_cast<std::size_t>(offset), static_cast<std::size_t>(count));
  }

  /// Visits it in parts that are small enough to copy through the cache.
  template <std::invocable<Share const&> Visit>
  void for_each_part(Visit visit) const {
    constexpr std::int64_t length = 1 << 16;
    for (std::int64_t first = 0; first < count; first += length)
      visit(part(first, least(length, count - first)));
  }

  template <std::invocable<ShareArray&> Visit>
  void for_each_array(Visit visit) {
    for (ShareArray* array : {&weights, &master})
      if (array->data != nullptr) visit(*array);
    for (ShareArray& array : slots)
      if (array.data != nullptr) visit(array);
  }
};

/// The shares that `rank` answers for: its own, and an equal part of those that all ranks hold.
/// Over all ranks they cover each element once.
inline std::vector<Share> owned_shares(std::span<Share const> held, int rank, int world) {
  std::int64_t common = 0;
  for (Share const& share : held) common += share.everywhere ? share.count : 0;
  std::int64_t const each = ceil_div(common, world);
  std::vector<Share> owned;
  std::int64_t start = 0;
  for (Share const& share : held) {
    if (!share.everywhere) {
      owned.push_back(share);
      continue;
    }
    std::int64_t const first = greatest(rank * each, start);
    std::int64_t const last = least((rank + 1) * each, start + share.count);
    if (first < last) owned.push_back(share.part(first - start, last - first));
    start += share.count;
  }
  return owned;
}

/// The share of a segment whose arrays are those of a step on `P`.
template <PolicySet P>
Share share_of(Segment const& segment, TensorList const& tensors) {
  using State = typename P::State;
  bool const remainders = std::same_as<typename State::template Master<bfloat16>, Remainder> &&
                          !tensors.all()[static_cast<std::size_t>(segment.tensor)].options.frozen;
  Share share;
  share.tensor = static_cast<std::size_t>(segment.tensor);
  share.offset = segment.origin - tensors.all()[share.tensor].origin;
  share.count = segment.count;
  share.weights = {segment.weights, segment.weight_type};
  share.master = {segment.master, remainders ? dtype_of<Remainder> : DType::f32};
  for (std::size_t i = 0; i < max_slots; ++i)
    share.slots[i] = {segment.slots[i], dtype_of<typename State::Slot>};
  return share;
}

}  // namespace keel::detail
