#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include <keel/math/detail/step/update.hpp>
#include <keel/ops/call.hpp>
#include <keel/policy/facts.hpp>
#include <keel/policy/rules.hpp>
#include <keel/policy/state.hpp>

namespace keel {

/// One tensor's arrays, each of `count` elements.
template <Element W, Element G = W, StatePolicy State = Fp32State>
struct UpdateTensor {
  static_assert(detail::CheckWeights<State, W>::value);

  W* weights = nullptr;
  G* grads = nullptr;
  std::int64_t count = 0;
  /// Only where `State` keeps one: an fp32 weight is its own master. Remainders start as zeros.
  typename State::template Master<std::conditional_t<dtype_of<W> == DType::f16, half, bfloat16>>*
      master = nullptr;
  /// As many as the rule uses, zero before step 1.
  std::array<typename State::Slot*, max_slots> slots = {};
  /// For each 8-bit slot, a word for every 32 elements or fewer. They too start as zeros.
  std::array<std::uint16_t*, max_slots> slot_scales = {};
};

/// The settings of one call of `update`.
struct UpdateOptions {
  std::int64_t step = 1;       ///< Updates of these tensors, this one included.
  double grad_multiplier = 1;  ///< Applied to gradients first: unscaling times clipping.
  bool zero_grads = false;     ///< Clear the gradients in the same pass.
  /// With `step`, a tensor's place in the list and an element's index, it decides each rounding.
  std::int64_t seed = 0;
  RandomBits generator = RandomBits::hash;  ///< As in `StochasticState`. 8-bit state has its own.
};

/// What an update could not store as computed.
struct UpdateResult {
  std::int64_t saturated = 0;        ///< Weights held at their format's largest value.
  std::int64_t rejected = 0;         ///< Elements with no finite result, which kept their state.
  std::int64_t first_rejected = -1;  ///< Counted through the tensors in order, or -1.
};

namespace detail {

template <UpdateRule Rule, Element W, Element G, StatePolicy State>
struct DirectUpdate {
  static_assert(!TensorRule<Rule>,
                "keel: this rule needs a pass over whole tensors, which keel::update does not "
                "make. Use keel::Optimizer.");

  using row_type = Segment;
  using rule_type = Rule;
  using state_type = State;
  using weight_type = W;

  typename Rule::Coefficients coefficients;
  Multiplier multiplier;
  UpdateOptions options;

  template <BodyLoop Loop>
  KEEL_HD KEEL_INLINE void operator()(Segment const& segment, Loop const& loop) const {
    update_segment<Rule, State, W, G>(
        segment, coefficients, multiplier,
        RoundingRng::of({options.seed, options.generator}, options.step,
                        static_cast<std::uint64_t>(segment.tensor), 0),
        options.zero_grads, loop);
  }
};

template <Backend B, Element W, Element G, StatePolicy State>
Segment checked_segment(CallCheck<B>& check, std::size_t index,
                        UpdateTensor<W, G, State> const& tensor, int slots) {
  Segment segment;
  segment.count = tensor.count;
  segment.tensor = static_cast<std::int32_t>(index);
  segment.weights = tensor.weights;
  segment.grads = tensor.grads;
  segment.master = tensor.master;
  check.writes("weights", index, tensor.weights, tensor.count);
  check.writes("gradient", index, tensor.grads, tensor.count);
  if constexpr (!std::is_void_v<typename State::template Master<Native<W>>>) {
    check.writes("master", index, tensor.master, tensor.count);
  } else if (segment.master != nullptr && segment.master != segment.weights) {
    refuse("update's tensor ", index, " has ", name_of(dtype_of<W>),
           " weights, which take no master under ", kind_name(State{}), ", but has one at ",
           segment.master);
  }
  for (int i = 0; i < slots; ++i) {
    auto* const slot = tensor.slots[static_cast<std::size_t>(i)];
    if constexpr (HasInt8Slots<State>) {
      auto* const scales = tensor.slot_scales[static_cast<std::size_t>(i)];
      check.uses(concat("slots[", i, "] ", index), slot, tensor.count, sizeof *slot, true);
      check.uses(concat("slot_scales[", i, "] ", index), scales, ceil_div(tensor.count, block_size),
                 sizeof *scales, true);
      segment.slot_scales[i] = scales;
    } else {
      check.writes(concat("slots[", i, "]"), index, slot, tensor.count);
    }
    segment.slots[i] = slot;
  }
  return segment;
}

template <Backend B, UpdateRule Rule, Element W, Element G, StatePolicy State>
void run_update(Device<B> const& device, Rule const& rule,
                std::span<UpdateTensor<W, G, State> const> tensors, UpdateOptions options,
                ElementSummary* summary) {
  validate(rule);
  check_at_least("UpdateOptions.step", options.step, 1);
  check_coefficient("UpdateOptions.grad_multiplier", options.grad_multiplier);
  check_generator("UpdateOptions.generator", options.generator);
  CallCheck check(device, "update", tensors.size());
  std::vector<Segment> segments;
  std::int64_t origin = 0;
  for (UpdateTensor<W, G, State> const& tensor : tensors) {
    segments.push_back(checked_segment(check, segments.size(), tensor, slots_used(rule)));
    segments.back().origin = std::exchange(origin, origin + tensor.count);
  }
  DirectUpdate<Rule, Native<W>, Native<G>, State> const op{
      rule.prepare({rule.lr, options.step, true}), Multiplier::of(options.grad_multiplier),
      options};
  device.elementwise(CallTable(device, std::span(segments)).get(), op, summary);
}

template <Element W, Element G, StatePolicy State>
std::span<UpdateTensor<W, G, State> const> as_list(UpdateTensor<W, G, State> const& tensor) {
  return {&tensor, 1};
}

template <std::ranges::contiguous_range L>
auto as_list(L const& tensors) -> decltype(as_list(*std::ranges::data(tensors))) {
  return tensors;
}

}  // namespace detail

/// An `UpdateTensor`, or a contiguous list of them.
template <class T>
concept UpdateTensors = requires(T const& tensors) { detail::as_list(tensors); };

/// Applies `rule`, at its own `lr`, to `tensors` in one fused pass, and waits for the counts. This
/// is the bare kernel: it does not skip. No non-finite value is stored, though: such an element
/// keeps its state and is counted.
/// @throws std::invalid_argument for a bad array, setting or option, or a master that `State` does
/// not keep.
template <Backend B, UpdateRule Rule, UpdateTensors Tensors>
UpdateResult update(B backend, Rule const& rule, Tensors const& tensors,
                    UpdateOptions options = {}) {
  using namespace detail;
  Device<B> const device(backend);
  Results<B, ElementSummary> const result(device);
  run_update(device, rule, as_list(tensors), options, result.get());
  ElementSummary const summary = fetch(device, result.get());
  return {static_cast<std::int64_t>(summary.saturated), static_cast<std::int64_t>(summary.rejected),
          summary.first_rejected ? summary.first_rejected.position() : -1};
}

/// `update` without the counts, so that on CUDA it only enqueues.
template <Backend B, UpdateRule Rule, UpdateTensors Tensors>
void update_async(B backend, Rule const& rule, Tensors const& tensors, UpdateOptions options = {}) {
  detail::run_update(detail::Device<B>(backend), rule, detail::as_list(tensors), options, nullptr);
}

}  // namespace keel
