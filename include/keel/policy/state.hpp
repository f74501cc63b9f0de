#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <type_traits>

#include <keel/math/update.hpp>
#include <keel/policy/detail/describe.hpp>

// In each policy an fp32 weight is its own master.
namespace keel {
namespace detail {

inline void check_generator(char const* name, RandomBits generator) {
  if (generator != RandomBits::hash && generator != RandomBits::quadratic)
    refuse(name, " must be RandomBits::hash or quadratic, but is ", static_cast<int>(generator));
}

struct Fp32Slots {
  using Slot = float;

  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE static auto load_slot(Io io, Slot const* slot) {
    return io.start_load(slot);
  }

  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE static void store_slot(Io io, Slot* slot, typename Io::Value value,
                                             RoundingRng /*rng*/) {
    io.store(slot, value);
  }
};

template <InstructionSet A>
struct LoadingWithRemainder {
  Loading<A, bfloat16> weight;
  Loading<A, Remainder> remainder;

  KEEL_DETAIL_ANY_SPACE
  KEEL_HD KEEL_INLINE Lanes<A> operator()() const { return join_remainder(weight(), remainder()); }
};

}  // namespace detail

/// Keeps an fp32 master of every 16-bit weight, and the rule's slots in fp32.
struct Fp32State : detail::Fp32Slots {
  template <Element W>
  using Master = std::conditional_t<std::same_as<W, float>, void, float>;

  [[nodiscard]] static char const* name() { return "Fp32State"; }

  template <ElementAccess Io, Element W>
  KEEL_HD KEEL_INLINE static auto load_weight(Io io, W const* weights, Master<W> const* master) {
    if constexpr (std::same_as<W, float>) {
      return io.start_load(weights);
    } else {
      return io.start_load(master);
    }
  }

  template <ElementAccess Io, Element W>
  KEEL_HD KEEL_INLINE static void store_weight(Io io, W* weights, Master<W>* master,
                                               typename Io::Value value,
                                               typename Io::Value in_range, RoundingRng /*rng*/) {
    if constexpr (!std::same_as<W, float>) io.store(master, value);
    io.store_finite(weights, in_range);
  }
};

/// `Fp32State`'s masters in 2 bytes fewer: a bf16 weight is the upper half of its master, and only
/// the remainder is kept beside it.
struct RemainderState : detail::Fp32Slots {
  template <Element W>
  using Master = std::conditional_t<std::same_as<W, float>, void, bfloat16>;
  static constexpr bool bf16_only = true;

  [[nodiscard]] static char const* name() { return "RemainderState"; }

  template <ElementAccess Io, Element W>
  KEEL_HD KEEL_INLINE static auto load_weight(Io io, W const* weights, Master<W> const* master) {
    if constexpr (std::same_as<W, bfloat16>) {
      return detail::LoadingWithRemainder<typename Io::Value::arithmetic>{io.start_load(weights),
                                                                          io.start_load(master)};
    } else {
      return io.start_load(weights);
    }
  }

  template <ElementAccess Io, Element W>
  KEEL_HD KEEL_INLINE static void store_weight(Io io, W* weights, Master<W>* master,
                                               typename Io::Value /*value*/,
                                               typename Io::Value in_range, RoundingRng /*rng*/) {
    if constexpr (std::same_as<W, bfloat16>) {
      detail::store_with_remainder(io, weights, master, in_range);
    } else {
      io.store(weights, in_range);
    }
  }
};

/// No master, and slots in bf16. Each store rounds up or down at random, so that updates and decays
/// which are too small for bf16 still happen in the mean.
struct StochasticState {
  std::int64_t seed = 0;  ///< With the update, the tensor and the index, it decides each rounding.
  RandomBits generator = RandomBits::hash;  ///< For a new run, prefer `quadratic`.

  template <Element W>
  using Master = void;
  using Slot = bfloat16;
  static constexpr bool bf16_only = true;

  [[nodiscard]] static char const* name() { return "StochasticState"; }
  void validate() const { detail::check_generator("StochasticState.generator", generator); }
  [[nodiscard]] std::string describe() const {
    // Checkpoints that name no generator have the hash.
    if (generator == RandomBits::hash) return describe_settings(name(), {{"seed", seed}});
    return describe_settings(name(), {{"seed", seed}, {"generator", name_of(generator)}});
  }

  template <ElementAccess Io, Element W>
  KEEL_HD KEEL_INLINE static auto load_weight(Io io, W const* weights, void const* /*master*/) {
    return io.start_load(weights);
  }

  template <ElementAccess Io, Element W>
  KEEL_HD KEEL_INLINE static void store_weight(Io io, W* weights, void* /*master*/,
                                               typename Io::Value /*value*/,
                                               typename Io::Value in_range, RoundingRng rng) {
    if constexpr (std::same_as<W, bfloat16>) {
      store_stochastically(io, weights, in_range, rng);
    } else {
      io.store(weights, in_range);
    }
  }

  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE static auto stored_weight(Io io, typename Io::Value in_range,
                                                RoundingRng rng) {
    return detail::round_stochastically(io, in_range, rng);
  }

  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE static auto load_slot(Io io, Slot const* slot) {
    return io.start_load(slot);
  }

  template <ElementAccess Io>
  KEEL_HD KEEL_INLINE static void store_slot(Io io, Slot* slot, typename Io::Value value,
                                             RoundingRng rng) {
    store_stochastically(io, slot, value, rng);
  }
};

namespace detail {

/// 8-bit slots. bf16 weights are held as under `ForBf16`, and others as under `Fp32State`.
template <StatePolicy ForBf16>
struct Int8Storage {
  std::int64_t seed = 0;  ///< With the update, the tensor and the index, it decides each rounding.

  template <Element W>
  using Weights = std::conditional_t<std::same_as<W, bfloat16>, ForBf16, Fp32State>;
  template <Element W>
  using Master = typename Weights<W>::template Master<W>;
  using Slot = std::uint8_t;
  static constexpr RandomBits generator = RandomBits::quadratic;

  [[nodiscard]] static char const* name() {
    return std::same_as<ForBf16, StochasticState> ? "StochasticInt8State" : "Int8State";
  }
  [[nodiscard]] std::string describe() const { return describe_settings(name(), {{"seed", seed}}); }

  template <ElementAccess Io, Element W>
  KEEL_HD KEEL_INLINE static auto load_weight(Io io, W const* weights, Master<W> const* master) {
    return Weights<W>::load_weight(io, weights, master);
  }

  template <ElementAccess Io, Element W>
  KEEL_HD KEEL_INLINE static void store_weight(Io io, W* weights, Master<W>* master,
                                               typename Io::Value value,
                                               typename Io::Value in_range, RoundingRng rng) {
    Weights<W>::store_weight(io, weights, master, value, in_range, rng);
  }

  template <ElementAccess Io>
    requires std::is_void_v<Master<bfloat16>>
  KEEL_HD KEEL_INLINE static auto stored_weight(Io io, typename Io::Value in_range,
                                                RoundingRng rng) {
    return ForBf16::stored_weight(io, in_range, rng);
  }
};

}  // namespace detail

/// Slots of 8 bits, rounded at random, with a 16-bit scale for each 32. A bf16 weight has its
/// remainder, as in `RemainderState`, and an fp16 one a master. Its one setting is `seed`.
using Int8State = detail::Int8Storage<RemainderState>;

/// The same, but a bf16 weight has no remainder, and is rounded as in `StochasticState`.
using StochasticInt8State = detail::Int8Storage<StochasticState>;

static_assert(StatePolicy<Fp32State> && StatePolicy<RemainderState> &&
              StatePolicy<StochasticState> && StatePolicy<Int8State> &&
              StatePolicy<StochasticInt8State>);

}  // namespace keel
