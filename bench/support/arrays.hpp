#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

#include <keel/keel.hpp>

namespace bench {

using keel::bfloat16;

template <keel::StatePolicy State>
using Arrays = keel::UpdateTensor<bfloat16, bfloat16, State>;

/// The bytes that an update moves for each parameter. Statistics read 2 more.
template <keel::StatePolicy State>
inline constexpr double update_bytes = [] {
  using Master = typename State::template Master<bfloat16>;
  double const slot =
      keel::detail::HasInt8Slots<State> ? 1 + 2.0 / 32 : sizeof(typename State::Slot);
  double const weight = std::same_as<Master, float> ? 10 : std::is_void_v<Master> ? 4 : 8;
  return 2 + weight + 4 * slot;
}();

/// Calls `visit(name, state)` with each storage, and with each generator of random bits.
template <std::invocable<std::string, keel::Fp32State> Visit>
void for_each_storage(Visit const& visit) {
  visit("Fp32State", keel::Fp32State{});
  visit("RemainderState", keel::RemainderState{});
  for (auto const generator : {keel::RandomBits::hash, keel::RandomBits::quadratic})
    visit(std::string("StochasticState/") + name_of(generator),
          keel::StochasticState{0, generator});
  visit("Int8State", keel::Int8State{});
  visit("StochasticInt8State", keel::StochasticInt8State{});
}

/// The arrays of an optimizer over one tensor.
template <keel::StatePolicy State, class Opt>
  requires requires(Opt const opt) { opt.state_bytes(); }
Arrays<State> arrays_of(Opt const& opt, bfloat16* weights, bfloat16* grads, std::int64_t count) {
  Arrays<State> arrays{weights, grads, count};
  opt.visit_state([&](keel::StateArray const& array) {
    if (array.field == "master") arrays.master = static_cast<decltype(arrays.master)>(array.data);
    for (std::size_t i = 0; i < 2; ++i) {
      std::string const name = "slot" + std::to_string(i);
      if (array.field == name) arrays.slots[i] = static_cast<typename State::Slot*>(array.data);
      if (array.field == name + "_scales")
        arrays.slot_scales[i] = static_cast<std::uint16_t*>(array.data);
    }
  });
  return arrays;
}

}  // namespace bench
