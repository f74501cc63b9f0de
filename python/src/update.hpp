#pragma once

#include <concepts>
#include <cstdint>

#include <keel/math/detail/step/update.hpp>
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

/// What an update reads besides its table. The pointers are into the back end's memory.
struct UpdateOrders {
  detail::Decision const* decision;
  AnyRule::Coefficients const* coefficients;  ///< By tensor.
  detail::TensorSettings const* tensors;
  detail::RngSeed seed;
};

/// `Rule` is `AnyRule`, or `AdamW` if every group has that. Gradients have their weights' type.
template <UpdateRule Rule, StatePolicy State>
struct Update : UpdateOrders {
  using row_type = detail::Segment;
  using rule_type = Rule;
  static constexpr bool stored_rows = true;

  KEEL_DETAIL_ANY_SPACE
  template <detail::BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(detail::Segment const& segment, Loop const& loop) const {
    if (segment.weight_type == DType::f32) {
      run<float, ForFp32>(segment, loop);
    } else if (segment.weight_type == DType::bf16) {
      // The two 8-bit states differ only here, so one kernel serves both.
      if constexpr (detail::HasInt8Slots<State>) {
        if (segment.master == nullptr) return run<bfloat16, StochasticInt8State>(segment, loop);
      }
      run<bfloat16, State>(segment, loop);
    } else if constexpr (!requires { State::bf16_only; }) {
      run<half, State>(segment, loop);
    }
  }

 private:
  /// Policies with fp32 slots treat fp32 weights alike, so they share that code.
  using ForFp32 = std::conditional_t<std::same_as<typename State::Slot, float>, Fp32State, State>;

  KEEL_DETAIL_ANY_SPACE
  template <Element W, StatePolicy Storage, detail::BodyLoop Loop>
  KEEL_HD KEEL_INLINE void run(detail::Segment const& segment, Loop const& loop) const {
    detail::Decision const orders = *decision;
    if (orders.scan)
      loop(detail::FindNonFinite<W>{static_cast<W const*>(segment.weights), segment.origin});
    detail::TensorSettings const& tensor = tensors[segment.tensor];
    if (!orders.apply || !tensor.active) return;
    AnyRule::Coefficients const& any = coefficients[segment.tensor];
    detail::update_segment<Rule, Storage, W, W>(
        segment, own(any), {orders.multiplier.value * any.sign, orders.multiplier.tiny},
        RoundingRng::of(seed, orders.update, tensor.key, segment.origin - tensor.origin), false,
        loop);
  }

  KEEL_HD KEEL_INLINE static auto const& own(AnyRule::Coefficients const& any) {
    if constexpr (std::same_as<Rule, AdamW>) {
      return any.adam;
    } else {
      return any;
    }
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
