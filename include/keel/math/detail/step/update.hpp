#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include <keel/math/detail/step/scan.hpp>
#include <keel/math/detail/step/transfer.hpp>
#include <keel/math/update.hpp>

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
  std::int64_t update = 0;  ///< Counted from 1.
};

/// Only a parameter that is taken by value accepts `{}`.
template <UpdateRule Rule>
struct CheckApply : std::true_type {
  static_assert(
      !requires(typename Rule::Coefficients c, Lanes<Scalar> value) {
        Rule::apply(c, {}, value, &value);
      },
      "keel: this UpdateRule's `apply` takes its weight by value, and so changes nothing. Take `V& "
      "weight`.");
};

template <UpdateRule Rule, StatePolicy State, Element W, Element G>
struct UpdateBody {
  static_assert(CheckApply<Rule>::value);

  using Slot = typename State::Slot;
  using Master = typename State::template Master<W>;
  static constexpr int slot_count = Rule::slots > 0 ? Rule::slots : 1;
  static constexpr std::uint32_t weight_limit = largest_bits(dtype_of<W>);
  /// What a slot is multiplied by, to overflow fp32 if rounding it could overflow `Slot`.
  static constexpr float slot_room = dtype_of<Slot> == DType::f16 ? 0x1.02p112F : 0x1.02p0F;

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
        // A 16-bit slot must have room to be rounded up.
        probe = math::fma(zero, sizeof(Slot) == 4 ? slots[i] : slots[i] * slot_room, probe);
      }
      return V::arithmetic::any_above((probe + weight).floats, limit);
    }

    /// False only if `exceeds(weight_limit)` is, and quicker for bf16 slots: values whose squares
    /// have a finite sum are far inside its range.
    KEEL_DETAIL_ANY_SPACE
    [[nodiscard]] KEEL_HD KEEL_INLINE bool may_exceed() const {
      if constexpr (dtype_of<Slot> == DType::bf16 && dtype_of<W> != DType::f16) {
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
  Slot* slots[slot_count];
  std::int64_t origin;
  RoundingRng rng;
  bool zero_grads;

  [[nodiscard]] KEEL_HD KEEL_INLINE auto arrays() const {
    auto all = arrays_at(weights, grads, master, slots[0]);
    KEEL_DETAIL_UNROLL
    for (Slot const* const slot : slots) all.include(slot);
    return all;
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

  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE void commit(Io io, Next<typename Io::Value> const& next) const {
    store(io, next, next.weight);
    if (zero_grads) io.store_zeros(grads);
  }

  KEEL_HD KEEL_INLINE void one(Access<Scalar> io, ElementSummary& summary) const {
    auto const next = apply_rule<true>(io);
    if (zero_grads) io.store_zeros(grads);
    if (next.exceeds(largest_bits(DType::f32))) {
      summary.reject(origin + io.index);
      return;
    }
    auto const limit = bit_cast<float>(std::uint32_t{weight_limit});
    if (magnitude_bits(next.weight.floats.lane[0]) > weight_limit) ++summary.saturated;
    store(io, next, (math::max)((math::min)(next.weight, limit), -limit));
  }

 private:
  [[nodiscard]] KEEL_HD KEEL_INLINE bool holds(int slot) const {
    if constexpr (requires(Rule rule) { rule.slots_used(); }) {
      return slots[slot] != nullptr;
    } else {
      return slot < Rule::slots;
    }
  }

  // `flatten` has clang inline a user's `apply` too.
  KEEL_DETAIL_ANY_SPACE
  template <bool MayBeTiny, ElementAccess Io, math::Value V = typename Io::Value>
  [[nodiscard, gnu::flatten]] KEEL_HD KEEL_INLINE Next<V> apply_rule(Io io) const {
    auto weight = State::load_weight(io, weights, master);
    using Started = decltype(State::load_slot(io, slots[0]));
    Started loading[slot_count];
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < slot_count; ++i) {
      loading[i] = holds(i) ? State::load_slot(io, slots[i]) : Started{};
    }
    V grad = io.load(grads);
    Next<V> next;
    next.weight = weight();
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < slot_count; ++i) next.slots[i] = loading[i]();
    if (MayBeTiny && multiplier.tiny) grad *= 0x1p-100F;
    Rule::apply(coefficients, next.weight, grad * multiplier.value, next.slots);
    return next;
  }

  /// One branch on the generator, so that each side draws once for all of the arrays.
  template <ElementAccess Io, math::Value V>
  KEEL_HD KEEL_INLINE void store(Io io, Next<V> const& next, V in_range) const {
    if constexpr (ChoosesGenerator<State>) {
      if (rng.generator == RandomBits::quadratic)
        return store(io, next, in_range, {rng.start, rng.key, RandomBits::quadratic});
    }
    store(io, next, in_range, {rng.start, rng.key, RandomBits::hash});
  }

  template <ElementAccess Io, math::Value V>
  KEEL_HD KEEL_INLINE void store(Io io, Next<V> const& next, V in_range, RoundingRng bits) const {
    State::store_weight(io, weights, master, next.weight, in_range, bits.for_array(0));
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < slot_count; ++i) {
      if (holds(i)) State::store_slot(io, slots[i], next.slots[i], bits.for_array(1 + i));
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
                {},
                segment.origin,
                rng,
                zero_grads};
  KEEL_DETAIL_UNROLL
  for (int i = 0; i < Elements::slot_count; ++i) {
    body.slots[i] = static_cast<typename State::Slot*>(segment.slots[i]);
  }
  loop(body);
}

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
