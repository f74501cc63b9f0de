#pragma once

#include <cstdint>
#include <type_traits>

#include <keel/math/update.hpp>

// A segment's slots as an update moves them: as a `StatePolicy` says, or as 8-bit codes in blocks.
namespace keel::detail {

template <UpdateRule Rule>
inline constexpr int slot_count = Rule::slots > 0 ? Rule::slots : 1;

template <UpdateRule Rule, StatePolicy State>
struct PolicySlots {
  using Slot = typename State::Slot;
  static constexpr DType range = dtype_of<Slot>;
  /// What a slot is multiplied by, to overflow fp32 if rounding it could overflow `Slot`.
  static constexpr float room = range == DType::f16 ? 0x1.02p112F : 0x1.02p0F;

  Slot* arrays[slot_count<Rule>];

  KEEL_HD KEEL_INLINE static PolicySlots of(Segment const& segment) {
    PolicySlots slots;
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < slot_count<Rule>; ++i)
      slots.arrays[i] = static_cast<Slot*>(segment.slots[i]);
    return slots;
  }

  KEEL_DETAIL_ANY_SPACE
  template <ElementAccess Io>
  [[nodiscard]] KEEL_HD KEEL_INLINE auto start(Io io, int slot) const {
    return State::load_slot(io, arrays[slot]);
  }

  KEEL_DETAIL_ANY_SPACE
  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE void store(Io io, int slot, typename Io::Value value, RoundingRng rng) const {
    State::store_slot(io, arrays[slot], value, rng);
  }
};

/// The 8-bit code of a slot.
///
/// A magnitude is rounded to a *level*: its float's exponent and first three fraction bits. Its
/// code is how far that lies above the block's scale, the level at which the block's largest gets
/// the highest code. Levels do not move with the scale, so a value that stays is never rounded
/// again, and bf16 holds each exactly. Below the scale a second moment is raised to it, which can
/// only shorten a step; any other slot spends a bit on its sign, and becomes 0.
struct Int8Code {
  static constexpr std::uint8_t level_shift = 20;

  bool second_moment;

  /// A word whose level is one of a value's two neighbours, so that the mean is the value.
  KEEL_DETAIL_ANY_SPACE
  template <InstructionSet A>
  KEEL_HD KEEL_INLINE static Bits<A> round(Access<A> io, Lanes<A> x, RoundingRng rng) {
    return (Bits<A>(x) & magnitude_mask) + (Bits<A>(rng.quadratic(io)) >> (32 - level_shift));
  }

  /// One whose level is the nearest. A finite value stays finite, and a NaN a NaN.
  static Bits<Scalar> round(float x) {
    std::uint32_t const size = magnitude_bits(x);
    if (size >= infinity_bits) return size > infinity_bits ? 0x7fc00000U : size;
    return least(round_shift(size, level_shift) << level_shift, infinity_bits - 1);
  }

  /// The upper half of that level's float.
  template <InstructionSet A>
  [[nodiscard]] KEEL_HD KEEL_INLINE Bits<A> scale(Bits<A> largest) const {
    Bits<A> const level = (largest >> 16) & 0xfff0U;
    return (level - ((second_moment ? 255U : 127U) << (level_shift - 16))).at_least(0U);
  }

  template <InstructionSet A>
  [[nodiscard]] KEEL_HD KEEL_INLINE Bits<A> encode(Lanes<A> x, Bits<A> rounded,
                                                   Bits<A> scale) const {
    Bits<A> const code = rounded.above(scale << 16) >> level_shift;
    return second_moment ? code : code | ((Bits<A>(x) >> 24) & 0x80U);
  }

  template <InstructionSet A>
  [[nodiscard]] KEEL_HD KEEL_INLINE Lanes<A> decode(Bits<A> code, Bits<A> scale) const {
    if (second_moment) return ((code << level_shift) + (scale << 16)).as_floats();
    Bits<A> const size = code & 0x7fU;
    Bits<A> const bits = ((size << level_shift) + (scale << 16)).unless_zero(size);
    return (bits | ((code << 24) & ~magnitude_mask)).as_floats();
  }
};

template <UpdateRule Rule>
struct Int8Slots {
  static_assert(
      Rule::slots == 0 || requires { Rule::second_moments; },
      "keel: 8-bit state must know which slots may never become 0. Give this UpdateRule "
      "a `static constexpr unsigned second_moments`, with a bit for each slot that holds "
      "squares.");

  using Slot = std::uint8_t;
  static constexpr DType range = DType::bf16;
  static constexpr float room = 0x1.12p0F;

  std::uint8_t* arrays[slot_count<Rule>];
  std::uint16_t* scales[slot_count<Rule>];

  KEEL_HD KEEL_INLINE static Int8Slots of(Segment const& segment) {
    Int8Slots slots;
    KEEL_DETAIL_UNROLL
    for (int i = 0; i < slot_count<Rule>; ++i) {
      slots.arrays[i] = static_cast<std::uint8_t*>(segment.slots[i]);
      slots.scales[i] = static_cast<std::uint16_t*>(segment.slot_scales[i]);
    }
    return slots;
  }

  KEEL_HD KEEL_INLINE static Int8Code code(int slot) {
    return {.second_moment = (second_moments<Rule>() >> slot & 1U) != 0};
  }

  template <InstructionSet A>
  struct Started {
    decltype(Access<A>{}.start_codes(nullptr)) codes;
    Bits<A> scale;
    Int8Code code;

    KEEL_DETAIL_ANY_SPACE
    KEEL_HD KEEL_INLINE Lanes<A> operator()() const { return code.decode(codes(), scale); }
  };

  template <InstructionSet A>
  [[nodiscard]] KEEL_HD KEEL_INLINE Started<A> start(Access<A> io, int slot) const {
    return {io.start_codes(arrays[slot]), io.load_by_block(scales[slot]), code(slot)};
  }

  /// For whole blocks.
  template <InstructionSet A>
  KEEL_HD KEEL_INLINE void store(Access<A> io, int slot, Lanes<A> value, RoundingRng rng) const {
    Bits<A> const rounded = Int8Code::round(io, value, rng);
    Bits<A> const scale = code(slot).scale(io.block_largest(rounded));
    io.store_codes(arrays[slot], code(slot).encode(value, rounded, scale));
    io.store_by_block(scales[slot], scale);
  }
};

template <UpdateRule Rule, StatePolicy State>
using SlotsOf = std::conditional_t<HasInt8Slots<State>, Int8Slots<Rule>, PolicySlots<Rule, State>>;

}  // namespace keel::detail
