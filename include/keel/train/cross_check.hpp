#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include <keel/cpu/backend.hpp>
#include <keel/train/detail/state/step_state.hpp>

namespace keel {

/// Something that a back end and the reference computed differently.
struct Difference {
  std::string tensor;       ///< Empty for a figure of the report.
  std::string field;        ///< "weights", "master", "slot0" to "slot3", or the report's member.
  std::int64_t index = -1;  ///< The first element that differs.
  std::int64_t count = 1;   ///< How many do.
  double value = 0;         ///< The back end's.
  double expected = 0;      ///< The reference's.
};

/// A difference in words, on one line.
inline std::string to_string(Difference const& d) {
  using detail::concat;
  std::string const values = concat(" is ", d.value, ", but the reference has ", d.expected);
  if (d.tensor.empty()) return concat("the report's ", d.field, values);
  return concat(d.field, " of '", d.tensor, "' at index ", d.index, values, "; ", d.count,
                " element(s) differ");
}

/// Writes what `to_string` gives.
inline std::ostream& operator<<(std::ostream& out, Difference const& difference) {
  return out << to_string(difference);
}

namespace detail {

/// A host copy of a step as it is now, gradients included, that runs on one thread with no SIMD.
template <Element T, PolicySet P>
class Reference {
 public:
  template <Backend B>
  explicit Reference(Step<B, T, P> const& live)
      : step_(Device<Cpu>(Cpu{.threads = 1, .isa = Isa::scalar}), live.tensors(),
              copy_segments(live), live.policies()) {
    std::vector<StateArray> sources;
    live.visit_state([&](StateArray const& array) { sources.push_back(array); });
    std::size_t next = 0;
    step_.visit_state([&](StateArray const& array) {
      live.device().download(array.data, sources[next++].data,
                             static_cast<std::size_t>(array.bytes));
    });
    if (Number const rate = fetch(live.device(), &live.control()->user_rate); rate.given)
      step_.control()->user_rate = on_host(live.device(), rate);
    step_.control()->probe = fetch(live.device(), &live.control()->probe);
    step_.publish_bound();
  }

  /// Takes an optimizer's step.
  template <Backend B>
  void take(Device<B> const& device, Number loss) {
    step_.measure(&step_.control()->record);
    step_.decide(on_host(device, loss));
    step_.template update<T>();
  }

  /// Takes an engine's, whose statistics came with its sums.
  template <Backend B>
  void take(Device<B> const& device, SharedFacts const& facts) {
    MergedRecord const merged = fetch(device, facts.merged);
    std::vector<float> const usage = fetch(device, facts.usage, std::ssize(step_.tensors().all()));
    step_.decide(SharedFacts{&merged, usage.data(), facts.position});
    step_.template update<float>();
  }

  /// Compares bits with `live`, once that has taken the step too.
  template <Backend B>
  [[nodiscard]] std::vector<Difference> differences(Step<B, T, P> const& live) const {
    std::vector<Difference> found;
    Outcome const ours = live.progress().outcome;
    Outcome const plain = step_.progress().outcome;
    auto const compare = [&](char const* field, double value, double expected) {
      bool const same = is_finite(value) ? value == expected : !is_finite(expected);
      if (!same) found.push_back({{}, field, -1, 1, value, expected});
    };
    compare("cause", static_cast<int>(ours.cause), static_cast<int>(plain.cause));
    compare("non_finite", static_cast<double>(ours.non_finite),
            static_cast<double>(plain.non_finite));
    compare("grad_norm", ours.grad_norm, plain.grad_norm);
    compare("max_grad", ours.max_grad, plain.max_grad);
    compare("lr", ours.lr, plain.lr);
    compare("next_loss_scale", ours.next_loss_scale, plain.next_loss_scale);
    for (std::size_t i = 0; i < live.segments().size(); ++i) {
      TensorSlice const a = slice_of<P>(live.segments()[i], live.tensors());
      TensorSlice const b = slice_of<P>(step_.segments()[i], live.tensors());
      auto const compare_array = [&](std::string field, TypedArray own, TypedArray expected) {
        Difference difference{live.tensors().all()[a.tensor].name, std::move(field), -1, 0};
        if (own.data != nullptr)
          compare_elements(live.device(), own, expected, a.count, difference);
        difference.index += a.offset;
        if (difference.count > 0) found.push_back(std::move(difference));
      };
      compare_array("weights", a.weights, b.weights);
      compare_array("master", a.master, b.master);
      for (std::size_t slot = 0; slot < max_slots; ++slot)
        compare_array(concat("slot", slot), a.slots[slot], b.slots[slot]);
    }
    return found;
  }

 private:
  template <Backend B>
  static Number on_host(Device<B> const& device, Number number) {
    return number.address != nullptr ? Number(fetch(device, number.address)) : number;
  }

  template <Backend B>
  static std::vector<float> words_of(Device<B> const& device, void const* data,
                                     std::int64_t bytes) {
    std::vector<float> words(static_cast<std::size_t>(bytes / 4 + 1));
    device.download(words.data(), data, static_cast<std::size_t>(bytes));
    return words;
  }

  template <Backend B>
  std::vector<Segment> copy_segments(Step<B, T, P> const& live) {
    std::vector<Segment> segments(live.segments().begin(), live.segments().end());
    for (Segment& segment : segments) {
      auto const copy = [&](void*& data, DType type) {
        if (data != nullptr)
          data = arrays_.emplace_back(words_of(live.device(), data, segment.count * size_of(type)))
                     .data();
      };
      copy(segment.weights, segment.weight_type);
      copy(segment.grads, segment.grad_type);
    }
    return segments;
  }

  static std::uint32_t bits_at(TypedArray array, std::int64_t i) {
    if (array.type == DType::f32) return load_bits(static_cast<float const*>(array.data) + i);
    return array.type == DType::f16 ? load_bits(static_cast<half const*>(array.data) + i)
                                    : load_bits(static_cast<bfloat16 const*>(array.data) + i);
  }

  template <Backend B>
  static void compare_elements(Device<B> const& device, TypedArray own, TypedArray expected,
                               std::int64_t count, Difference& difference) {
    std::vector<float> copy = words_of(device, own.data, count * size_of(own.type));
    own.data = copy.data();
    for (std::int64_t i = 0; i < count; ++i) {
      if (bits_at(own, i) == bits_at(expected, i) || difference.count++ > 0) continue;
      difference.index = i;
      difference.value = bit_cast<float>(bits_at(own, i));
      difference.expected = bit_cast<float>(bits_at(expected, i));
    }
  }

  std::vector<std::vector<float>> arrays_;
  Step<Cpu, T, P> step_;
};

}  // namespace detail
}  // namespace keel
