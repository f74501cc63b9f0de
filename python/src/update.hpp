#pragma once

#include <concepts>
#include <cstdint>

#include <keel/math/detail/step/average.hpp>
#include <keel/policy/state.hpp>

#include "rule.hpp"

// The update of PyTorch's tensors: of any element types in one table, with weights that the user
// may have written since the last step. PyTorch does not say when, so the update itself looks.
namespace keel::python {

enum class StateKind : std::uint8_t { fp32, remainder, stochastic, int8, stochastic_int8 };

/// `Fp32State`, but a weight that is no longer its master's rounding replaces that master.
struct EditableMaster : Fp32State {
  template <detail::InstructionSet A, Element W>
  struct Loading {
    detail::Loading<A, W> weight;
    detail::Loading<A, float> master;

    KEEL_DETAIL_ANY_SPACE
    KEEL_HD KEEL_INLINE detail::Lanes<A> operator()() const {
      auto const stored = weight();
      auto const precise = master();
      return math::if_less(math::abs(math::round_to<W>(precise) - stored), 0x1p-126F, precise,
                           stored);
    }
  };

  template <ElementAccess Io, Element W>
  KEEL_HD KEEL_INLINE static auto load_weight(Io io, W const* weights, Master<W> const* master) {
    if constexpr (std::same_as<W, float>) {
      return io.start_load(weights);
    } else {
      return Loading<typename Io::Value::arithmetic, W>{io.start_load(weights),
                                                        io.start_load(master)};
    }
  }
};

/// `Int8State`, whose fp16 weights may be edited too.
struct EditableInt8 : Int8State {
  template <ElementAccess Io, Element W>
  KEEL_HD KEEL_INLINE static auto load_weight(Io io, W const* weights, Master<W> const* master) {
    using Policy = std::conditional_t<std::same_as<W, half>, EditableMaster, Int8State>;
    return Policy::load_weight(io, weights, master);
  }
};

/// Calls `op.run<W, Storage>(segment, loop)` with a segment's type of weights and its policy.
KEEL_DETAIL_ANY_SPACE
template <StatePolicy State, detail::RowOp Op, detail::BodyLoop Loop>
KEEL_HD KEEL_INLINE void run_typed(Op const& op, detail::Segment const& segment, Loop const& loop) {
  // Policies with fp32 slots treat fp32 weights alike, so they share that code.
  using ForFp32 = std::conditional_t<std::same_as<typename State::Slot, float>, Fp32State, State>;
  if (segment.weight_type == DType::f32) {
    op.template run<float, ForFp32>(segment, loop);
  } else if (segment.weight_type == DType::bf16) {
    // The two 8-bit states differ only here, so one kernel serves both.
    if constexpr (detail::HasInt8Slots<State>) {
      if (segment.master == nullptr)
        return op.template run<bfloat16, StochasticInt8State>(segment, loop);
    }
    op.template run<bfloat16, State>(segment, loop);
  } else if constexpr (!requires { State::bf16_only; }) {
    op.template run<half, State>(segment, loop);
  }
}

/// What an update reads besides its table. The pointers are into the back end's memory.
struct UpdateOrders {
  detail::Decision const* decision;
  AnyRule::Coefficients const* coefficients;  ///< By tensor.
  detail::TensorSettings const* tensors;
  detail::RngSeed seed;
  float average_share;  ///< The new weights', in a segment that has an average.
};

/// `Rule` is `EveryRule`, or `AdamW` if all of the table has that, and no average. Gradients have
/// their weights' type.
template <UpdateRule Rule, StatePolicy State>
struct Update : UpdateOrders {
  using row_type = detail::Segment;
  using rule_type = Rule;
  static constexpr bool stored_rows = true;

  template <detail::BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(detail::Segment const& segment, Loop const& loop) const {
    run_typed<State>(*this, segment, loop);
  }

  KEEL_DETAIL_ANY_SPACE
  template <Element W, StatePolicy Storage, detail::BodyLoop Loop>
  KEEL_HD KEEL_INLINE void run(detail::Segment const& segment, Loop const& loop) const {
    detail::Decision const orders = *decision;
    auto const* const weights = static_cast<W const*>(segment.weights);
    if (orders.scan) loop(detail::FindNonFinite<W>{weights, segment.origin});
    if (!orders.apply) return;
    detail::TensorSettings const& tensor = tensors[segment.tensor];
    [[maybe_unused]] auto* const average = static_cast<float*>(segment.average);
    if (!tensor.active) {
      if constexpr (!std::same_as<Rule, AdamW>) {
        auto const* const master =
            static_cast<typename Storage::template Master<W> const*>(segment.master);
        if (average != nullptr)
          loop(detail::AverageBody<Storage, W>{weights, master, average, average_share});
      }
      return;
    }
    AnyRule::Coefficients const& any = coefficients[segment.tensor];
    detail::Multiplier const multiplier{orders.multiplier.value * any.sign, orders.multiplier.tiny};
    auto const rng =
        RoundingRng::of(seed, orders.update, tensor.key, segment.origin - tensor.origin);
    if constexpr (std::same_as<Rule, AdamW>) {
      detail::update_segment<Rule, Storage, W, W>(segment, any.adam, multiplier, rng, false, loop);
    } else {
      detail::update_segment<Rule, Storage, W, W>(
          segment, any, multiplier, rng, false,
          detail::AveragingLoop<Loop, true>{loop, average, average_share});
    }
  }
};

/// `detail::ReadDirections` for such a table.
template <detail::HasDirection Rule, StatePolicy State>
struct ReadDirections : UpdateOrders {
  using row_type = detail::Segment;
  using rule_type = Rule;
  static constexpr bool stored_rows = true;

  bool skips_replicas;  ///< For sums over ranks, in which each element must count once.

  template <detail::BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(detail::Segment const& segment, Loop const& loop) const {
    if (!decision->apply || !tensors[segment.tensor].active) return;
    if (segment.in_norm || !skips_replicas) run_typed<State>(*this, segment, loop);
  }

  KEEL_DETAIL_ANY_SPACE
  template <Element W, StatePolicy Storage, detail::BodyLoop Loop>
  KEEL_HD KEEL_INLINE void run(detail::Segment const& segment, Loop const& loop) const {
    AnyRule::Coefficients const& any = coefficients[segment.tensor];
    detail::update_segment<Rule, Storage, W, W>(
        segment, any, {decision->multiplier.value * any.sign, decision->multiplier.tiny}, {}, false,
        loop);
  }
};

/// Divides gradients that are fp32 or bf16 by the loss scale, whatever the verdict.
struct Unscale {
  using row_type = detail::Segment;

  detail::Decision const* decision;

  KEEL_DETAIL_ANY_SPACE
  template <detail::BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(detail::Segment const& segment, Loop const& loop) const {
    float const factor = decision->multiplier.value;
    if (segment.grads == nullptr || factor == 1) return;
    if (segment.grad_type == DType::f32) {
      auto* const grads = static_cast<float*>(segment.grads);
      loop(detail::Assign<float, Scaled<float>>{grads, {{grads}, factor}});
    } else {
      auto* const grads = static_cast<bfloat16*>(segment.grads);
      loop(detail::Assign<bfloat16, Scaled<bfloat16>>{grads, {{grads}, factor}});
    }
  }

 private:
  template <Element G>
  struct Scaled : detail::Loaded<G> {
    float factor;

    template <ElementAccess Io>
    KEEL_HD KEEL_INLINE typename Io::Value operator()(Io io) const {
      return io.load(this->from) * factor;
    }
  };
};

}  // namespace keel::python
