#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include <keel/math/update.hpp>

// A `StatePolicy` as data, for the code that sizes, saves and restores state.
namespace keel::detail {

/// Whether a value is finite, but too large for `dtype`.
inline bool saturates(float value, DType dtype) {
  std::uint32_t const magnitude = magnitude_bits(value);
  return magnitude > largest_bits(dtype) && magnitude < infinity_bits;
}

/// Such a value becomes the largest that `dtype` can hold.
inline float saturated(float value, DType dtype) {
  if (!saturates(value, dtype)) return value;
  return bit_cast<float>((bit_cast<std::uint32_t>(value) & ~magnitude_mask) | largest_bits(dtype));
}

/// Converts between full-precision values and host copies of a policy's weights and master.
struct MasterCodec {
  void (*decode)(void const* weights, void const* master, std::span<float> values) = nullptr;
  void (*encode)(std::span<float const> values, void* weights, void* master) = nullptr;

  /// False where there is no master, or it is a plain fp32 copy.
  explicit operator bool() const { return decode != nullptr; }
};

template <StatePolicy State, Element W>
struct CodecOf {
  using Master = typename State::template Master<W>;

  static void decode(void const* weights, void const* master, std::span<float> values) {
    auto const* const stored = static_cast<W const*>(weights);
    for (Access<Scalar> io{0}; io.index != std::ssize(values); ++io.index) {
      bool const finite = math::is_finite(io.load(stored).floats.lane[0]);
      io.store(values.data(),
               finite ? State::load_weight(io, stored, static_cast<Master const*>(master))()
                      : io.load(stored));
    }
  }

  /// No update gives a policy a value that is not finite, so such a one is stored plainly.
  static void encode(std::span<float const> values, void* weights, void* master) {
    for (Access<Scalar> io{0}; float const value : values) {
      if (math::is_finite(value)) {
        State::store_weight(io, static_cast<W*>(weights), static_cast<Master*>(master),
                            Lanes<Scalar>(value), Lanes<Scalar>(saturated(value, dtype_of<W>)),
                            RoundingRng{});
      } else {
        io.store(static_cast<W*>(weights), value);
        io.store(static_cast<Master*>(master), 0.0F);
      }
      ++io.index;
    }
  }
};

/// Whether a policy touches a master of fp32 weights, which have none.
template <StatePolicy State>
bool uses_master_of_float() {
  using Master = typename State::template Master<float>;
  if constexpr (std::is_void_v<Master>) {
    return false;
  } else {
    Access<Scalar> const io{0};
    float weight = 1;
    Master master = 4.0F;
    Lanes<Scalar> const value = State::load_weight(io, &weight, &master)();
    State::store_weight(io, &weight, &master, value, value, RoundingRng{});
    return value.floats.lane[0] != 1 || float{master} != 4;
  }
}

/// One array that is kept for a tensor, with an entry for each element or for each block.
struct StateField {
  static constexpr int average = -2;
  static constexpr int master = -1;

  int slot;  ///< Or one of those.
  std::int64_t entry_bytes;
  bool scales = false;  ///< Whether it holds the scales of the slot's blocks.

  [[nodiscard]] char const* name() const {
    constexpr char const* names[2][max_slots] = {
        {"slot0", "slot1", "slot2", "slot3"},
        {"slot0_scales", "slot1_scales", "slot2_scales", "slot3_scales"}};
    if (slot == average) return "average";
    return slot == master ? "master" : names[scales ? 1 : 0][slot];
  }

  [[nodiscard]] std::int64_t entries(std::int64_t elements) const {
    return scales ? ceil_div(elements, block_size) : elements;
  }
  [[nodiscard]] std::int64_t bytes(std::int64_t elements) const {
    return entries(elements) * entry_bytes;
  }

  [[nodiscard]] void*& array_of(Segment& segment) const {
    if (slot == average) return segment.average;
    if (slot == master) return segment.master;
    return scales ? segment.slot_scales[slot] : segment.slots[slot];
  }
};

struct StateFormat {
  bool has_master = false;  ///< For 16-bit weights. An fp32 weight is its own master.
  DType master = DType::f32;
  DType slot = DType::f32;  ///< For 8-bit slots, the type that holds all their values.
  bool int8_slots = false;
  MasterCodec codec;
  bool has_average = false;
  bool takes_fp32 = true;  ///< Whether the policy can hold fp32 weights.

  /// With `Copies`, the master is known to be a plain copy, which moves faster without a codec.
  template <StatePolicy State, Element W, bool Copies>
  static StateFormat of() {
    static_assert(CheckWeights<State, W>::value);
    using Master = typename State::template Master<W>;
    StateFormat format;
    format.int8_slots = HasInt8Slots<State>;
    format.slot = dtype_of<std::conditional_t<HasInt8Slots<State>, bfloat16, typename State::Slot>>;
    format.takes_fp32 = !uses_master_of_float<State>();
    if constexpr (!std::is_void_v<Master>) {
      format.has_master = true;
      format.master = dtype_of<Master>;
      if constexpr (!Copies) format.codec = {CodecOf<State, W>::decode, CodecOf<State, W>::encode};
    }
    return format;
  }

  /// Whether the master alone is the value, and not what the weight lacks of it.
  [[nodiscard]] bool master_is_copy() const {
    if (!codec || master != DType::f32) return !codec;
    float const value = 1;
    alignas(float) std::byte weight[sizeof(float)];
    float stored = 0;
    codec.encode({&value, 1}, weight, &stored);
    return stored == value;
  }

  /// Visits the fields of a tensor with such weights, whose rule uses `slots` slots.
  template <std::invocable<StateField> Visit>
  void for_each_field(DType weights, int slots, Visit visit) const {
    if (has_master && weights != DType::f32) visit(StateField{StateField::master, size_of(master)});
    for (int i = 0; i < slots; ++i) {
      visit(StateField{i, int8_slots ? 1 : size_of(slot)});
      if (int8_slots) visit(StateField{i, sizeof(std::uint16_t), true});
    }
    if (has_average) visit(StateField{StateField::average, sizeof(float)});
  }
};

}  // namespace keel::detail
