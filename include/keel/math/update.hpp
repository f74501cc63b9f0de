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

/// The arithmetic of one element.
///
/// `slots` state values, zero at first, are kept for each element. `prepare` runs once a tensor and
/// step, and `apply` on every element. Optional members: `int slots_used() const`, if settings can
/// make the last slots unnecessary (those then read as zero); `max_gradient`, the largest gradient
/// that `apply` can take (2^63 by default, which can be squared); `validate()`.
template <class R>
concept UpdateRule =
    std::is_trivially_copyable_v<R> && std::is_trivially_copyable_v<typename R::Coefficients> &&
    (R::slots >= 0 && R::slots <= max_slots) &&
    requires(R const rule, RuleStep step, typename R::Coefficients const coefficients,
             detail::Lanes<detail::Scalar> value) {
      { rule.lr } -> std::convertible_to<double>;
      { rule.prepare(step) } -> std::same_as<typename R::Coefficients>;
      R::apply(coefficients, value, value, &value);
    };

/// How master weights and a rule's slots are stored.
///
/// `Master<W>` is the element type of the array kept beside weights of type `W`: `float` for a full
/// copy, `bfloat16` for the bits of a remainder, or `void` for none. A load only starts, and a call
/// of its result gives the value. `store_weight` is given the new `value`, and as `in_range` the
/// same held within the finite range of `W`. Optional members: `seed`, `generator`, `validate()`;
/// `bf16_only`, to refuse fp16 weights.
template <class S>
concept StatePolicy = std::is_trivially_copyable_v<S> && Element<typename S::Slot> &&
                      requires(detail::Access<detail::Scalar> io, bfloat16* weights,
                               typename S::template Master<bfloat16>* master,
                               typename S::Slot* slot, detail::RoundingRng rng) {
                        S::store_weight(io, weights, master, S::load_weight(io, weights, master)(),
                                        io.load(weights), rng);
                        S::store_slot(io, slot, S::load_slot(io, slot)(), rng);
                      };

namespace detail {

template <StatePolicy State, Element W>
struct CheckWeights : std::true_type {
  static_assert(
      dtype_of<W> != DType::f16 || !requires { requires State::bf16_only; },
      "keel: this StatePolicy needs bf16 weights. Use keel::Fp32State with fp16.");
};

template <class State>
concept ChoosesGenerator =
    std::same_as<std::remove_const_t<decltype(State::generator)>, RandomBits>;

template <StatePolicy State>
RngSeed rng_seed(State const& state) {
  RngSeed source;
  if constexpr (requires { state.seed; }) source.seed = static_cast<std::int64_t>(state.seed);
  if constexpr (ChoosesGenerator<State>) source.generator = state.generator;
  return source;
}

}  // namespace detail
}  // namespace keel
