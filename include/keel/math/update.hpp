#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include <keel/math/access.hpp>
#include <keel/math/rounding.hpp>

namespace keel {

/// What a rule needs to prepare one tensor's coefficients.
struct RuleStep {
  double lr;          ///< The group's rate, schedule included.
  std::int64_t step;  ///< Updates of this tensor, this one included.
  bool decay;         ///< Whether weight decay applies to this tensor.
};

namespace detail {

/// A rule whose `apply` is also given the direction that its `transform` has made.
template <class R>
concept TakesDirection =
    requires(typename R::Coefficients const coefficients, Lanes<Scalar> value) {
      R::direction(coefficients, value, value, &value);
      R::apply(coefficients, value, value, &value, value);
    };

}  // namespace detail

/// The arithmetic of one element.
///
/// `slots` state values, zero at first, are kept for each element. `prepare` runs once a tensor and
/// step, and `apply` on every element. Optional members: `int slots_used() const`, if settings can
/// make the last slots unnecessary (those then read as zero); `max_gradient`, the largest gradient
/// that `apply` can take (2^63 by default, which can be squared); `validate()`;
/// `second_moments`, which 8-bit state needs: a mask of the slots that hold squares. A rule that
/// needs a whole tensor is also a `TensorRule`.
template <class R>
concept UpdateRule =
    std::is_trivially_copyable_v<R> && std::is_trivially_copyable_v<typename R::Coefficients> &&
    (R::slots >= 0 && R::slots <= max_slots) &&
    requires(R const rule, RuleStep step) {
      { rule.lr } -> std::convertible_to<double>;
      { rule.prepare(step) } -> std::same_as<typename R::Coefficients>;
    } &&
    (detail::TakesDirection<R> ||
     requires(typename R::Coefficients const coefficients, detail::Lanes<detail::Scalar> value) {
       R::apply(coefficients, value, value, &value);
     });

namespace detail {

template <class S, class W>
concept NamesMaster =
    Element<typename S::template Master<W>> || std::is_void_v<typename S::template Master<W>>;

template <class S, class W>
concept LoadsWeights = NamesMaster<S, W> && requires(Access<Scalar> io, W* weights,
                                                     typename S::template Master<W>* master) {
  S::load_weight(io, weights, master)();
};

template <class S, class W>
concept MovesWeights = LoadsWeights<S, W> && requires(Access<Scalar> io, W* weights,
                                                      typename S::template Master<W>* master) {
  S::store_weight(io, weights, master, S::load_weight(io, weights, master)(), io.load(weights),
                  RoundingRng{});
};

template <class S>
concept MovesSlots =
    Element<typename S::Slot> && requires(Access<Scalar> io, typename S::Slot* slot) {
      S::store_slot(io, slot, S::load_slot(io, slot)(), RoundingRng{});
    };

/// A policy whose slots keel itself codes in blocks.
template <class S>
concept HasInt8Slots = std::same_as<typename S::Slot, std::uint8_t>;

}  // namespace detail

/// How master weights and a rule's slots are stored. With an `ElementAccess` as `io` and a
/// `RoundingRng` as `rng`, its static members are `load_weight(io, weights, master)`,
/// `store_weight(io, weights, master, value, in_range, rng)`, `load_slot(io, slot)` and
/// `store_slot(io, slot, value, rng)`.
///
/// `Slot` is the slots' element type. `Master<W>` is that of the array kept beside weights of type
/// `W`, or `void` for none, as for `float`. A load returns an `Io::Value`, or something whose call
/// gives one. `in_range` is the new `value` held within the finite range of `W`. A store may be
/// repeated, so it must read no array. `store_slot` may only round, since checkpoints read slots as
/// they lie. Optional members: `seed`, `generator`, `validate()`; `bf16_only`, to refuse fp16
/// weights; `stored_weight(io, in_range, rng)`, the bf16 that a store with no master leaves, if
/// that is not the nearest.
template <class S>
concept StatePolicy =
    std::is_trivially_copyable_v<S> && (detail::MovesSlots<S> || detail::HasInt8Slots<S>) &&
    detail::MovesWeights<S, bfloat16> && detail::MovesWeights<S, float>;

namespace detail {

template <StatePolicy State, Element W>
struct CheckWeights : std::true_type {
  static_assert(
      dtype_of<W> != DType::f16 || !requires { requires State::bf16_only; },
      "keel: this StatePolicy needs bf16 weights. Use keel::Fp32State with fp16.");
};

template <UpdateRule Rule>
KEEL_HD constexpr unsigned second_moments() {
  if constexpr (requires { Rule::second_moments; }) {
    return Rule::second_moments;
  } else {
    return 0;
  }
}

template <class State>
concept FixesGenerator = std::same_as<decltype(&State::generator), RandomBits const*>;

template <class State>
concept ChoosesGenerator =
    std::same_as<std::remove_const_t<decltype(State::generator)>, RandomBits>;

template <StatePolicy State>
RngSeed rng_seed([[maybe_unused]] State state) {
  RngSeed source;
  if constexpr (requires { state.seed(); }) {
    source.seed = static_cast<std::int64_t>(state.seed());
  } else if constexpr (requires { state.seed; }) {
    source.seed = static_cast<std::int64_t>(state.seed);
  }
  static_assert(
      ChoosesGenerator<State> || !requires { state.generator(); },
      "keel: a state policy's `generator` must be a data member of type RandomBits.");
  if constexpr (ChoosesGenerator<State>) source.generator = state.generator;
  return source;
}

}  // namespace detail
}  // namespace keel
