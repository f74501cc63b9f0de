#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>
#include <vector>

#include <keel/io/detail/checkpoint/staging.hpp>

namespace keel::detail::disk {

/// The bytes of some slices as they were at one moment. It answers for the run's own addresses, so
/// the code that reads a run reads it too, and needs no run.
class HostCopy {
 public:
  /// The `Memory` of one slice.
  class Slice {
   public:
    void download(void* to, void const* from, std::size_t bytes) const {
      std::memcpy(to, find(from, bytes), bytes);
    }
    void upload(void* to, void const* from, std::size_t bytes) const {
      std::memcpy(find(to, bytes), from, bytes);
    }

   private:
    friend class HostCopy;

    [[nodiscard]] std::byte* find(void const* original, std::size_t bytes) const {
      for (auto const& [address, copy] : arrays_) {
        std::size_t const offset = reinterpret_cast<std::uintptr_t>(original) - address;
        if (offset <= copy.size() && bytes <= copy.size() - offset) return copy.data() + offset;
      }
      throw std::logic_error("keel: a save reads an array that TensorSlice::for_each_array omits");
    }

    struct Array {
      std::uintptr_t address;
      std::span<std::byte> copy;
    };
    std::vector<Array> arrays_;
  };

  [[nodiscard]] static std::int64_t bytes_for(std::span<TensorSlice const> slices) {
    std::int64_t bytes = 0;
    for (TensorSlice const& slice : slices)
      stored(slice).for_each_array([&](std::span<std::byte> array) { bytes += std::ssize(array); });
    return bytes;
  }

  /// @pre `to` has room for `bytes_for(slices)`.
  HostCopy(RunState& state, std::span<TensorSlice const> slices, std::byte* to) {
    for (TensorSlice const& slice : slices) {
      auto& arrays = slices_.emplace_back().arrays_;
      stored(slice).for_each_array([&](std::span<std::byte> array) {
        state.download(slice, to, array.data(), array.size());
        arrays.push_back({reinterpret_cast<std::uintptr_t>(array.data()), {to, array.size()}});
        to += array.size();
      });
    }
  }

  [[nodiscard]] Slice const& of(std::size_t slice) const { return slices_[slice]; }

 private:
  /// Weights that a plain master stands for are not stored.
  static TensorSlice stored(TensorSlice slice) {
    if (slice.master.data != nullptr && !slice.codec) slice.weights.data = nullptr;
    return slice;
  }

  std::vector<Slice> slices_;
};

}  // namespace keel::detail::disk
