#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "support/arrays.hpp"

// keel's step with its types erased, for the C functions that steps.py calls.
namespace bench {

struct Stepper {
  std::function<void()> step;
  std::function<void()> same_bytes;
  std::function<std::vector<float>(bool)> read;  ///< The first moments, or else the masters.
};

/// AdamW with PyTorch's defaults, clipped at 1. `move(arrays)` moves a step's bytes.
template <keel::Backend B, std::copy_constructible Move>
Stepper* open_stepper(B backend, std::string_view state, bfloat16* weights, bfloat16* grads,
                      std::int64_t count, double scale, Move move) {
  auto const open = [&]<keel::StatePolicy State>(State policy) {
    keel::Parameters<bfloat16> params;
    params.add("w", weights, grads, count);
    auto const opt =
        std::make_shared<keel::Optimizer<B, bfloat16, keel::DynamicScale, keel::ClipNorm, State>>(
            backend, params, keel::DynamicScale{.initial = scale, .cap = scale}, policy);
    return new Stepper{
        [opt] { opt->step_async(); },
        [move, arrays = arrays_of<State>(*opt, weights, grads, count)] { move(arrays); },
        [opt](bool moments) { return moments ? opt->slot("w", 0) : opt->master("w"); }};
  };
  if (state == "remainder") return open(keel::RemainderState{});
  if (state == "quadratic") return open(keel::StochasticState{0, keel::RandomBits::quadratic});
  return state == "stochastic" ? open(keel::StochasticState{}) : open(keel::Fp32State{});
}

}  // namespace bench

// NOLINTBEGIN(misc-definitions-in-headers): each library includes this once.
extern "C" {
void keel_step(bench::Stepper* stepper) { stepper->step(); }
void keel_same_bytes(bench::Stepper* stepper) { stepper->same_bytes(); }
void keel_read(bench::Stepper* stepper, std::int64_t moments, float* to) {
  std::ranges::copy(stepper->read(moments != 0), to);
}
void keel_close(bench::Stepper* stepper) { delete stepper; }
}
// NOLINTEND(misc-definitions-in-headers)
