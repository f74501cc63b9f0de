#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include <keel/math/detail/step/scan.hpp>
#include <keel/math/detail/step/slots.hpp>
#include <keel/math/detail/step/transfer.hpp>
#include <keel/math/tensor_rule.hpp>

namespace keel::detail {

/// The number that turns a stored gradient into the one a rule sees. Unscaling and clipping
/// together can fall below a float's normal range, so a `tiny` one has a further factor of 2^-100.
struct Multiplier {
  float value = 1;
  bool tiny = false;

  KEEL_HD static Multiplier of(double exact) {
    bool const is_tiny = exact > 0 && exact < 0x1p-126;
    return {static_cast<float>(is_tiny ? exact * 0x1p100 : exact), is_tiny};
  }
};

/// What a step needs to know of a tensor.
struct TensorSettings {
  std::int32_t group = 0;
  bool decay = true;
  bool active = false;    ///< Not frozen, and has a gradient.
  std::int16_t rule = 0;  ///< Which of the step's types of rule it has.
  std::uint64_t key = 0;  ///< Sets its random bits apart from other tensors'.
  std::int64_t origin = 0;
};

/// What `decide` tells the update.
struct alignas(16) Decision {
  Multiplier multiplier;
  bool apply = false;
  bool scan = false;        ///< On a skip, whether to look for weights that are not finite.
  bool rescale = false;     ///< Whether delayed scales are to learn from this step.
  std::int64_t update = 0;  ///< Counted from 1.
};

/// Only a parameter that is taken by value accepts `{}`.
template <UpdateRule Rule>
struct CheckApply : std::true_type {
  static_assert(
      !requires(typename Rule::Coefficients c, Lanes<Scalar> value) {
        Rule::apply(c, {}, value, &value);
      } && !(Transforms<Rule> &&
             requires(typename Rule::Coefficients c, Lanes<Scalar> value) {
               Rule::apply(c, {}, value, &value, value);
             }),
      "keel: this UpdateRule's `apply` takes its weight by value, and so changes nothing. Take `V& "
      "weight`.");
  static_assert(
      Adapts<Rule> ||
          !(requires(typename Rule::Coefficients c) { Rule::adapt(c, DirectionNorms{}); }),
      "keel: a TensorRule's `adapt` must return its Coefficients, and needs `template <math::Value "
      "V> static V direction(Coefficients const&, V weight, V grad, V* slot)` beside it.");
};

struct NoDirection {};

template <math::Value V>
struct WeightAndDirection {
  V weight;
  V direction;
};

template <UpdateRule Rule, StatePolicy State, Element W, Element G>
struct UpdateBody {
  static_assert(CheckApply<Rule>::value);

  using state_type = State;
  using weight_type = W;
  using Slots = SlotsOf<Rule, State>;
  using Master = typename State::template Master<W>;
  static constexpr int slot_count = detail::slot_count<Rule>;
  static constexpr std::uint32_t weight_limit = largest_bits(dtype_of<W>);

  template <math::Value V>
  struct Next {
    V weight;
    V slots[slot_count];

    KEEL_DETAIL_ANY_SPACE
    [[nodiscard]] KEEL_HD KEEL_INLINE bool exceeds(std::uint32_t limit) const {
      // Zero times a slot is NaN if the slot is not finite, and otherwise leaves the weight as it
      // is. The zero is a product so that fast-math cannot see through it.
      V const zero = V(0.0F) * 0.0F;
      V probe = zero;
      KEEL_DETAIL_UNROLL
      for (int i = 0; i < Rule::slots; ++i) {
        // A narrow slot must have room to be rounded up.
        probe =
            math::fma(zero, Slots::range == DType::f32 ? slots[i] : slots[i] * Slots::room, probe);
      }
      return V::arithmetic::any_above((probe + weight).floats, limit);
    }

    /// False only if `exceeds(weight_limit)` is, and quicker for bf16 slots: values whose squares
    /// have a finite sum are far inside its range.
    KEEL_DETAIL_ANY_SPACE
    [[nodiscard]] KEEL_HD KEEL_INLINE bool may_exceed() const {
      if constexpr (Slots::range == DType::bf16 && dtype_of<W> != DType::f16) {
        auto squares = add_squares(slots[0]);
        KEEL_DETAIL_UNROLL
        for (int i = 1; i < Rule::slots; ++i) squares = add_squares(slots[i], squares);
        squares = add_squares(weight, squares);  // Last, as it is the last to be known.
        return V::arithmetic::any_above(squares.floats, weight_limit);
      } else {
        return exceeds(weight_limit);
      }
    }
  };

  typename Rule::Coefficients coefficients;
  Multiplier multiplier;
  W* weights;
  G* grads;
  Master* master;
  Slots slots;
  std::int64_t origin;
  RoundingRng rng;
  bool zero_grads;
  std::conditional_t<Transforms<Rule>, float const*, NoDirection> direction = {};

  [[nodiscard]] KEEL_HD KEEL_INLINE auto arrays() const {
    using Moved = std::conditional_t<HasInt8Slots<State>, void, typename Slots::Slot>;
    auto all = arrays_at(weights, grads, master, static_cast<Moved const*>(nullptr));
    KEEL_DETAIL_UNROLL
    for (auto const* const slot : slots.arrays) all.include(slot);
    if constexpr (Transforms<Rule>) {
      return all.with(direction);
    } else {
      return all;
    }
  }

  /// The weights, and the direction that a `TensorRule` would step along. Nothing is stored.
  KEEL_DETAIL_ANY_SPACE
  template <ElementAccess Io, math::Value V = typename Io::Value>
  [[nodiscard, gnu::flatten]] KEEL_HD KEEL_INLINE WeightAndDirection<V> weight_and_direction(
      Io io) const {
    Next<V> state;
    V const grad = load<true>(io, state);
    return {state.weight, Rule::direction(coefficients, state.weight, grad, state.slots)};
  }

  template <ElementAccess Io>
  [[nodiscard]] KEEL_HD KEEL_INLINE Next<typename Io::Value> compute(Io io) const {
    return apply_rule<false>(io);
  }

  template <math::Value V>
  [[nodiscard]] KEEL_HD KEEL_INLINE bool accepts(Next<V> const& next) const {
    bool const in_range = !next.may_exceed();
    return in_range && !multiplier.tiny;
  }

  /// Returns the weights as `State::load_weight` would now give them.
  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE typename Io::Value commit(Io io, Next<typename Io::Value> const& next) const {
    auto const stored = with_generator(
        [&](RoundingRng bits) KEEL_DETAIL_INLINED { return store(io, next, next.weight, bits); });
    if (zero_grads) io.store_zeros(grads);
    return stored;
  }

  KEEL_HD KEEL_INLINE void one(Access<Scalar> io, ElementSummary& summary) const
    requires(!HasInt8Slots<State>)
  {
    auto const next = apply_rule<true>(io);
    if (zero_grads) io.store_zeros(grads);
    if (rejects(io, next, summary)) return;
    Lanes<Scalar> const in_range = saturate(next.weight, summary);
    with_generator([&](RoundingRng bits)
                       KEEL_DETAIL_INLINED { return store(io, next, in_range, bits); });
  }

  /// Computes the block twice, first to find its scales. One rejected element keeps all of it as it
  /// was.
  KEEL_HD KEEL_INLINE void one_block(std::int64_t first, int count, ElementSummary& summary) const
    requires HasInt8Slots<State>
  {
    RoundingRng const bits{rng.start, rng.key, State::generator};
    auto const rounded = [&](Access<Scalar> io, Lanes<Scalar> value, int slot) {
      return Int8Code::round(io, value, bits.for_array(1 + slot));
    };
    Bits<Scalar> scales[slot_count] = {};
    bool sound = true;
    for (Access<Scalar> io{first}; io.index != first + count; ++io.index) {
      auto const next = apply_rule<true>(io);
      sound &= !rejects(io, next, summary);
      for_each_slot([&](int i) {
        scales[i] = scales[i].at_least(Slots::code(i).scale(rounded(io, next.slots[i], i)));
      });
    }
    for (Access<Scalar> io{first}; io.index != first + count; ++io.index) {
      auto const next = apply_rule<true>(io);
      if (zero_grads) io.store_zeros(grads);
      if (!sound) continue;
      store_weight(io, next.weight, saturate(next.weight, summary), bits);
      for_each_slot([&](int i) {
        io.store_codes(
            slots.arrays[i],
            Slots::code(i).encode(next.slots[i], rounded(io, next.slots[i], i), scales[i]));
      });
    }
    if (sound)
      for_each_slot(
          [&](int i) { Access<Scalar>{first}.store_by_block(slots.scales[i], scales[i]); });
  }

 private:
  [[nodiscard]] KEEL_HD KEEL_INLINE bool holds(int slot) const {
    if constexpr (requires(Rule rule) { rule.slots_used(); }) {
      return slots.arrays[slot] != nullptr;
    } else {
      return slot < Rule::slots;
    }
  }

  KEEL_DETAIL_ANY_SPACE
  template <std::invocable<int> Visit>
  KEEL_HD KEEL_INLINE void for_each_slot(Visit visit) const {
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < slot_count; ++i) {
      if (holds(i)) visit(i);
    }
  }

  KEEL_HD KEEL_INLINE bool rejects(Access<Scalar> io, Next<Lanes<Scalar>> const& next,
                                   ElementSummary& summary) const {
    if (!next.exceeds(largest_bits(DType::f32))) return false;
    summary.reject(origin + io.index);
    return true;
  }

  KEEL_HD KEEL_INLINE static Lanes<Scalar> saturate(Lanes<Scalar> weight, ElementSummary& summary) {
    auto const limit = bit_cast<float>(std::uint32_t{weight_limit});
    if (magnitude_bits(weight.floats.lane[0]) > weight_limit) ++summary.saturated;
    return (math::max)((math::min)(weight, limit), -limit);
  }

  /// Returns the gradient as the rule is to see it.
  KEEL_DETAIL_ANY_SPACE
  template <bool MayBeTiny, ElementAccess Io, math::Value V>
  [[nodiscard]] KEEL_HD KEEL_INLINE V load(Io io, Next<V>& state) const {
    auto weight = State::load_weight(io, weights, master);
    using Started = decltype(slots.start(io, 0));
    Started loading[slot_count];
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < slot_count; ++i) {
      loading[i] = holds(i) ? slots.start(io, i) : Started{};
    }
    V grad = io.load(grads);
    state.weight = weight();
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < slot_count; ++i) state.slots[i] = loading[i]();
    if (MayBeTiny && multiplier.tiny) grad *= 0x1p-100F;
    return grad * multiplier.value;
  }

  // `flatten` has clang inline a user's `apply` too.
  KEEL_DETAIL_ANY_SPACE
  template <bool MayBeTiny, ElementAccess Io, math::Value V = typename Io::Value>
  [[nodiscard, gnu::flatten]] KEEL_HD KEEL_INLINE Next<V> apply_rule(Io io) const {
    Next<V> next;
    if constexpr (requires { Rule::direction_is_optional; }) {
      // One kernel then serves tensors with a transform and without.
      using Started = decltype(io.start_load(direction));
      auto const along = direction != nullptr ? io.start_load(direction) : Started{};
      V const grad = load<MayBeTiny>(io, next);
      Rule::apply(coefficients, next.weight, grad, next.slots, along());
    } else if constexpr (Transforms<Rule>) {
      auto const along = io.start_load(direction);
      V const grad = load<MayBeTiny>(io, next);
      Rule::apply(coefficients, next.weight, grad, next.slots, along());
      // A tensor that has failed is all NaN, which a rule's minimum or sign might lose.
      next.weight = math::fma(V(0.0F) * 0.0F, along(), next.weight);
    } else {
      V const grad = load<MayBeTiny>(io, next);
      Rule::apply(coefficients, next.weight, grad, next.slots);
    }
    return next;
  }

  /// One branch on the generator, so that each side draws once for all of the arrays.
  KEEL_DETAIL_ANY_SPACE
  template <std::invocable<RoundingRng> Store>
  KEEL_HD KEEL_INLINE auto with_generator(Store store_with) const {
    if constexpr (FixesGenerator<State>) {
      return store_with({rng.start, rng.key, State::generator});
    } else {
      if constexpr (ChoosesGenerator<State>) {
        if (rng.generator == RandomBits::quadratic)
          return store_with({rng.start, rng.key, RandomBits::quadratic});
      }
      return store_with({rng.start, rng.key, RandomBits::hash});
    }
  }

  template <ElementAccess Io, math::Value V>
  KEEL_HD KEEL_INLINE V store(Io io, Next<V> const& next, V in_range, RoundingRng bits) const {
    V const stored = store_weight(io, next.weight, in_range, bits);
    for_each_slot([&](int i) KEEL_DETAIL_INLINED {
      slots.store(io, i, next.slots[i], bits.for_array(1 + i));
    });
    return stored;
  }

  KEEL_DETAIL_ANY_SPACE
  template <ElementAccess Io, math::Value V>
  KEEL_HD KEEL_INLINE V store_weight(Io io, V value, V in_range, RoundingRng bits) const {
    State::store_weight(io, weights, master, value, in_range, bits.for_array(0));
    if constexpr (!std::is_void_v<Master> || std::same_as<W, float>) {
      return value;
    } else if constexpr (std::same_as<W, bfloat16> &&
                         requires { State::stored_weight(io, in_range, bits); }) {
      return State::stored_weight(io, in_range, bits.for_array(0));
    } else {
      return math::round_to<W>(in_range);
    }
  }
};

/// Runs the update of a segment whose types are known.
KEEL_DETAIL_ANY_SPACE
template <UpdateRule Rule, StatePolicy State, Element W, Element G, BodyLoop Loop>
KEEL_HD KEEL_INLINE void update_segment(Segment const& segment,
                                        typename Rule::Coefficients const& coefficients,
                                        Multiplier multiplier, RoundingRng rng, bool zero_grads,
                                        Loop const& loop) {
  using Elements = UpdateBody<Rule, State, W, G>;
  Elements body{coefficients,
                multiplier,
                static_cast<W*>(segment.weights),
                static_cast<G*>(segment.grads),
                static_cast<typename Elements::Master*>(segment.master),
                Elements::Slots::of(segment),
                segment.origin,
                rng,
                zero_grads};
  if constexpr (Transforms<Rule>) body.direction = segment.direction;
  loop(body);
}

/// An `UpdateBody`, or one that does more.
template <class B>
concept Updating = Body<B> && requires { typename B::state_type; };

/// The update pass of a step, over segments whose weights are `T` or `float`, and gradients `Grad`
/// or `float`. It reads its orders from the back end's memory, so that a captured graph follows
/// each new decision.
template <UpdateRule Rule, StatePolicy State, Element T, Element Grad>
struct DecidedUpdate {
  using row_type = Segment;
  using rule_type = Rule;
  using state_type = State;
  using weight_type = T;
  static constexpr bool stored_rows = true;

  Decision const* decision;
  typename Rule::Coefficients const* coefficients;  ///< By tensor.
  TensorSettings const* tensors;
  RngSeed source;
  bool zero_grads;

  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Segment const& segment, Loop const& loop) const {
    if (decision->scan) ScanWeights<T>{}(segment, loop);
    if (!tensors[segment.tensor].active) return;
    if (std::same_as<Grad, float> || segment.grad_type == DType::f32) {
      run<float>(segment, loop);
    } else {
      run<Grad>(segment, loop);
    }
  }

 private:
  KEEL_DETAIL_ANY_SPACE
  template <Element G, BodyLoop Loop>
  KEEL_HD KEEL_INLINE void run(Segment const& segment, Loop const& loop) const {
    Decision const orders = *decision;
    TensorSettings const& tensor = tensors[segment.tensor];
    RoundingRng const rng =
        RoundingRng::of(source, orders.update, tensor.key, segment.origin - tensor.origin);
    if (!orders.apply) {
      if (zero_grads) loop(Assign<G, Zeros>{static_cast<G*>(segment.grads), {}});
    } else if (std::same_as<T, float> || segment.weight_type == DType::f32) {
      update_segment<Rule, State, float, G>(segment, coefficients[segment.tensor],
                                            orders.multiplier, rng, zero_grads, loop);
    } else {
      update_segment<Rule, State, T, G>(segment, coefficients[segment.tensor], orders.multiplier,
                                        rng, zero_grads, loop);
    }
  }
};

}  // namespace keel::detail
