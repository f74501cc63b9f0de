#pragma once

#include <cstdint>

#include <keel/core/detail/random.hpp>
#include <keel/cuda/backend.cuh>
#include <keel/ops/call.hpp>

// Holds a tile's square root and quotient against the device's IEEE instructions.
namespace test {

/// A thread's turn gives each lane a root's argument, and a dividend and a divisor. One doubtful
/// lane sends a warp the slow way, so a tile's values are alike: consecutive, or of one exponent.
__global__ static void compare_arithmetic(std::uint64_t stride, std::uint64_t* wrong) {
  using keel::detail::mix;
  using Tile = keel::detail::TileArithmetic;
  auto const tile = static_cast<std::uint64_t>(keel::detail::warp_in_grid());
  auto const lanes = [&](auto bits) {
    return Tile::generate([&](int i) {
      std::uint64_t const place = keel::detail::lane_id() * Tile::width + i;
      return __uint_as_float(static_cast<std::uint32_t>(bits(place)));
    });
  };
  // The last and the first mantissas are the hardest, and a dividend is often zero.
  auto const operand = [&](std::uint64_t key) {
    std::uint64_t const shared = mix(key, tile);
    return lanes([&](std::uint64_t place) -> std::uint64_t {
      std::uint64_t const own = mix(shared, place);
      std::uint64_t const mantissas[] = {own, own & 3, ~(own & 3), 0};
      if (key == 1 && own >> 60 == 0) return own & 0x80000000;
      return (shared & 0xff800000) | (mantissas[(own >> 40) & 3] & 0x7fffff);
    });
  };
  Tile::V const x = lanes([&](std::uint64_t place) { return tile * stride + place; });
  Tile::V const a = operand(1);
  Tile::V const b = operand(2);
  Tile::V const roots = Tile::sqrt(x);
  Tile::V const quotients = Tile::div(a, b);
  auto const count = [&](float ours, float exact) {
    auto const size = [](float value) { return __float_as_uint(value) << 1; };
    bool const both_nan = size(ours) > 0xff000000U && size(exact) > 0xff000000U;
    if (!both_nan && __float_as_uint(ours) != __float_as_uint(exact))
      keel::detail::AtomicCombine::add(*wrong, 1);
  };
  for (int i = 0; i < Tile::width; ++i) {
    count(roots.lane[i], keel::math::sqrt(x.lane[i]));
    count(quotients.lane[i], keel::math::div(a.lane[i], b.lane[i]));
  }
}

/// Of 256 roots and quotients for each of `tiles`, a power of two. 2^24 tiles take every root.
inline std::uint64_t wrong_roots_and_quotients(keel::Cuda cuda, std::int64_t tiles) {
  using namespace keel::detail;
  Device<keel::Cuda> const device(cuda);
  Results<keel::Cuda, std::uint64_t> const wrong(device);
  launch("arithmetic", compare_arithmetic, {tiles / 4, 4 * warp_threads}, cuda.stream,
         (std::uint64_t{1} << 32) / static_cast<std::uint64_t>(tiles), wrong.get());
  return fetch(device, wrong.get());
}

}  // namespace test
