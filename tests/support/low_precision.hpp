#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "support/model.hpp"

namespace test {

// Few types, because each costs build time. Together they have each way to hold a weight.
using Int8Optimizer = keel::Optimizer<Backend, bfloat16, keel::AdamW, keel::Int8State>;
using SmallestOptimizer = keel::Optimizer<Backend, bfloat16, keel::StochasticInt8State, keel::Fp8>;
using Fp8Optimizer = keel::Optimizer<Backend, half, keel::Fp8, keel::Recovery>;

inline constexpr keel::Recovery no_recovery{{.budget = 0}, {.budget = 0}};

/// A copy's codes and scales, as bytes.
struct CopyBytes {
  std::vector<std::uint8_t> codes;
  std::vector<std::uint8_t> block_scales;
  float scale = 0;

  friend bool operator==(CopyBytes const&, CopyBytes const&) = default;

  static CopyBytes read(keel::detail::Device<Backend> const& from, keel::Fp8Weights copy,
                        std::int64_t count) {
    auto const bytes = [&](void const* data, std::int64_t size) {
      return keel::detail::fetch(from, static_cast<std::uint8_t const*>(data), size);
    };
    if (copy.scale == nullptr)
      return {bytes(copy.codes, count), bytes(copy.block_scales, count / 32)};
    return {bytes(copy.codes, count), {}, keel::detail::fetch(from, copy.scale).scale};
  }

  /// What they should be, one element at a time. A `scale` of 0 stands for MXFP8.
  static CopyBytes of(std::vector<float> const& values, float scale) {
    CopyBytes copy{{}, {}, scale};
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (copy.scale == 0 && i % 32 == 0) {
        float amax = 0;
        for (std::size_t j = i; j < i + 32; ++j) amax = std::max(amax, std::abs(values[j]));
        int power = -127;
        while (std::ldexp(448.0, power) < amax) ++power;
        copy.block_scales.push_back(static_cast<std::uint8_t>(power + 127));
        scale = std::ldexp(1.0F, -power);
      }
      copy.codes.push_back(keel::e4m3::saturating(values[i] * scale).bits);
    }
    return copy;
  }
};

inline float largest_of(std::vector<float> const& values) {
  float top = 0;
  for (float const value : values) top = std::max(top, std::abs(value));
  return top;
}

}  // namespace test
