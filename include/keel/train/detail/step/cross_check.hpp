#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <keel/cpu/detail/scalar_host.hpp>
#include <keel/train/detail/state/slice_values.hpp>
#include <keel/train/detail/step/make_parts.hpp>
#include <keel/train/detail/step/step.hpp>
#include <keel/train/difference.hpp>

namespace keel::detail {

/// Repeats a step on a host copy of it, gradients included, and compares the bits.
template <StepKind Kind>
class CrossCheck final : public StepObserver {
 public:
  /// `policies` are the step's own.
  CrossCheck(Step& live, std::destructible auto const& policies)
      : StepObserver(live), parts_(make_parts<Kind>(Device<ScalarHost>{}, policies)) {}

  std::vector<Difference> found;

  void before_verdict([[maybe_unused]] Number loss,
                      [[maybe_unused]] SharedFacts const* facts) override {
    Step& plain =
        reference_.emplace(std::move(parts_), step().settings(), step().tensors(), copy_rows(), -1);
    plain.copy_from(step());
    Control& control = *plain.control();
    control.user_rate = on_host(control.user_rate);
    if constexpr (Kind == StepKind::local) {
      control.record = {};
      plain.measure(&control.record);
      plain.decide(on_host(loss));
    } else {  // The statistics came with the sums.
      MergedRecord const merged = fetch(memory(), facts->merged);
      auto const usage = fetch(memory(), facts->usage, std::ssize(step().tensors().all()));
      SharedFacts const copied{&merged, usage.data(), facts->position, facts->samples};
      plain.decide({}, &copied);
    }
  }

  void after_update() override {
    if (!reference_) return;
    // Norms may need other ranks, and no two libraries' products have the same bits.
    reference_->copy_coefficients_from(step());
    reference_->update();
    compare(step().progress().outcome, reference_->progress().outcome);
    for (std::size_t i = 0; i < step().segments().size(); ++i) {
      if (step().groups().of(step().segments()[i]).transforms()) continue;
      TensorSlice const own = step().slice(step().segments()[i]);
      TensorSlice const plain = reference_->slice(reference_->segments()[i]);
      compare(own, "weights", own.weights, plain.weights);
      compare(own, "master", own.master, plain.master);
      compare(own, "average", own.average, plain.average);
      for (std::size_t slot = 0; slot < max_slots; ++slot)
        compare(own, concat("slot", slot), own.slots[slot], plain.slots[slot]);
      CopyArrays const& ours = step().segments()[i].copy;
      CopyArrays const& theirs = reference_->segments()[i].copy;
      compare<e4m3>(own, "fp8", ours.codes, theirs.codes, 1);
      compare<e8m0>(own, "fp8_block_scales", ours.block_scales, theirs.block_scales, block_size);
    }
  }

 private:
  [[nodiscard]] StateMemory const& memory() const { return step().memory(); }

  [[nodiscard]] Number on_host(Number number) const {
    return number.address != nullptr ? Number(fetch(memory(), number.address)) : number;
  }

  std::vector<Segment> copy_rows() {
    std::vector<Segment> rows(step().segments().begin(), step().segments().end());
    for (Segment& row : rows) {
      auto const copy = [&](void*& data, DType type) {
        auto const count = static_cast<std::size_t>(row.count);
        if (data != nullptr && count > 0)
          data = arrays_.emplace_back(host_copy(memory(), {data, type}, count)).data();
      };
      copy(row.weights, row.weight_type);
      copy(row.grads, row.grad_type);
      auto const copy_bytes = [&](std::uint8_t*& data, std::int64_t count) {
        if (data != nullptr && Kind == StepKind::summed)
          data = copies_.emplace_back(fetch(memory(), data, count)).data();
      };
      copy_bytes(row.copy.codes, row.count);
      copy_bytes(row.copy.block_scales, row.count / block_size);
    }
    return rows;
  }

  void compare(Outcome const& own, Outcome const& plain) {
    auto const figure = [&](char const* field, double value, double expected) {
      bool const same = is_finite(value) ? value == expected : !is_finite(expected);
      if (!same) found.push_back({{}, field, -1, 1, value, expected});
    };
    figure("cause", static_cast<int>(own.cause), static_cast<int>(plain.cause));
    figure("non_finite", static_cast<double>(own.non_finite),
           static_cast<double>(plain.non_finite));
    figure("grad_norm", own.grad_norm, plain.grad_norm);
    figure("max_grad", own.max_grad, plain.max_grad);
    figure("lr", own.lr, plain.lr);
    figure("next_loss_scale", own.next_loss_scale, plain.next_loss_scale);
  }

  void compare(TensorSlice const& slice, std::string field, TypedArray own, TypedArray expected) {
    if (own.data == nullptr) return;
    std::vector<float> values = host_floats(slice.count);
    std::vector<float> wanted = host_floats(slice.count);
    read_values(memory(), own, values);
    read_values(HostDevice{}, expected, wanted);
    compare(slice, std::move(field), values, wanted, 1);
  }

  /// Each code stands for `elements` elements.
  template <std::copyable Code>
  void compare(TensorSlice const& slice, std::string field, std::uint8_t const* own,
               std::uint8_t const* expected, std::int64_t elements) {
    if (own == nullptr) return;
    auto const widened = [&](Memory auto const& from, std::uint8_t const* codes) {
      std::vector<float> values;
      for (std::uint8_t const code : fetch(from, codes, slice.count / elements))
        values.push_back(static_cast<float>(Code::from_bits(code)));
      return values;
    };
    compare(slice, std::move(field), widened(memory(), own), widened(HostDevice{}, expected),
            elements);
  }

  void compare(TensorSlice const& slice, std::string field, std::vector<float> const& values,
               std::vector<float> const& wanted, std::int64_t elements) {
    Difference difference{step().tensors().all()[slice.tensor].name, std::move(field), -1, 0};
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (load_bits(&values[i]) == load_bits(&wanted[i]) || difference.count++ > 0) continue;
      difference.index = slice.offset + static_cast<std::int64_t>(i) * elements;
      difference.value = values[i];
      difference.expected = wanted[i];
    }
    if (difference.count > 0) found.push_back(std::move(difference));
  }

  StepParts parts_;
  std::vector<std::vector<std::byte>> arrays_;
  std::vector<std::vector<std::uint8_t>> copies_;
  std::optional<Step> reference_;
};

}  // namespace keel::detail
