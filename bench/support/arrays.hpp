#pragma once

#include <concepts>
#include <cstdint>
#include <string>

#include <keel/keel.hpp>

namespace bench {

using keel::bfloat16;

template <keel::StatePolicy State>
using Arrays = keel::UpdateTensor<bfloat16, bfloat16, State>;

/// The bytes that an update moves for each parameter. Statistics read 2 more.
template <keel::StatePolicy State>
inline constexpr double update_bytes = std::same_as<State, keel::Fp32State>        ? 28
                                       : std::same_as<State, keel::RemainderState> ? 26
                                                                                   : 14;

/// Calls `visit(name, state)` with each storage, and with each generator of random bits.
template <std::invocable<std::string, keel::Fp32State> Visit>
void for_each_storage(Visit const& visit) {
  visit("Fp32State", keel::Fp32State{});
  visit("RemainderState", keel::RemainderState{});
  for (auto const generator : {keel::RandomBits::hash, keel::RandomBits::quadratic})
    visit(std::string("StochasticState/") + name_of(generator),
          keel::StochasticState{0, generator});
}

/// The arrays of an optimizer over one tensor.
template <keel::StatePolicy State, class Opt>
  requires requires(Opt const opt) { opt.state_bytes(); }
Arrays<State> arrays_of(Opt const& opt, bfloat16* weights, bfloat16* grads, std::int64_t count) {
  Arrays<State> arrays{weights, grads, count};
  opt.visit_state([&](keel::StateArray const& array) {
    auto* const slot = static_cast<typename State::Slot*>(array.data);
    if (array.field == "master") arrays.master = static_cast<decltype(arrays.master)>(array.data);
    if (array.field == "slot0") arrays.slots[0] = slot;
    if (array.field == "slot1") arrays.slots[1] = slot;
  });
  return arrays;
}

}  // namespace bench
