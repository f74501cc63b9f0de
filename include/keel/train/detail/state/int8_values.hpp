#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <keel/core/detail/memory.hpp>
#include <keel/train/detail/state/tensor_slice.hpp>

namespace keel::detail {

/// A host copy of the blocks of an 8-bit slot in which some values lie.
class Int8Values {
 public:
  template <Memory M>
  Int8Values(M const& memory, TypedArray const& array, std::size_t count)
      : code_(array.blocks.code),
        lead_(array.blocks.first % block_size),
        stored_codes_(static_cast<std::uint8_t*>(array.data) - lead_),
        stored_scales_(array.blocks.scales + array.blocks.first / block_size),
        scales_(fetch(memory, stored_scales_,
                      ceil_div(lead_ + static_cast<std::int64_t>(count), block_size))),
        codes_(fetch(memory, stored_codes_,
                     least(std::ssize(scales_) * block_size,
                           array.blocks.size - array.blocks.first + lead_))) {}

  void read(std::span<float> values) const { decode(lead_, values); }

  /// Rounds to nearest, so values that were read from such a slot get their codes back. Those in a
  /// block that is written in parts do too, if it held zeros before the first.
  template <Memory M>
  [[gnu::noinline]] void write(M const& memory, std::span<float const> values) {
    std::vector<float> all(codes_.size());
    decode(0, all);
    std::ranges::copy(values, all.begin() + lead_);
    std::ranges::fill(scales_, 0);
    for (std::size_t i = 0; i < all.size(); ++i) {
      std::uint16_t& scale = scales_[i / block_size];
      auto const own = code_.scale(Int8Code::round(all[i])).words.lane[0];
      scale = greatest(scale, static_cast<std::uint16_t>(own));
    }
    for (Access<Scalar> io{0}; float const value : all) {
      io.store_codes(codes_.data(), code_.encode(Lanes<Scalar>(value), Int8Code::round(value),
                                                 io.load_by_block(scales_.data())));
      ++io.index;
    }
    memory.upload(stored_codes_, codes_.data(), codes_.size());
    memory.upload(stored_scales_, scales_.data(), std::span(scales_).size_bytes());
  }

 private:
  void decode(std::int64_t first, std::span<float> values) const {
    for (Access<Scalar> io{first}; float& value : values) {
      value = code_.decode(io.start_codes(codes_.data()), io.load_by_block(scales_.data()))
                  .floats.lane[0];
      ++io.index;
    }
  }

  Int8Code code_;
  std::int64_t lead_;  ///< The codes in the first block that come before the values.
  std::uint8_t* stored_codes_;
  std::uint16_t* stored_scales_;
  std::vector<std::uint16_t> scales_;
  std::vector<std::uint8_t> codes_;
};

}  // namespace keel::detail
