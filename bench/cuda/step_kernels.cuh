#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <span>
#include <string>
#include <vector>

#include <keel/keel.cuh>

#include "support/device_timer.cuh"
#include "support/subject.hpp"

namespace bench {

using keel::detail::ElementwiseTuning;
using keel::detail::StatsTuning;
using keel::detail::TunedStatistics;
using keel::detail::TunedUpdate;
using keel::detail::TuningOf;

/// The sizes on a command line, less those that the device's memory cannot hold.
inline std::vector<std::int64_t> sizes_that_fit(std::span<char* const> arguments) {
  constexpr double bytes_each = 21;  // With fp32 state, and both ends of the copy.
  std::vector<std::int64_t> sizes;
  for (char const* const argument : arguments) {
    double const size = std::stod(argument);
    if (size * bytes_each < 0.9 * static_cast<double>(device_properties().totalGlobalMem)) {
      sizes.push_back(static_cast<std::int64_t>(size));
    } else {
      std::printf("%s parameters do not fit this device\n", argument);
    }
  }
  return sizes;
}

/// A device-to-device copy of a model's bf16 weights.
class Copy {
 public:
  explicit Copy(std::int64_t count)
      : memory_(device_, static_cast<std::size_t>(4 * count), keel::detail::Lifetime::state) {
    device_.zero(memory_.data(), memory_.bytes());
  }

  /// Read and written, for each parameter.
  static constexpr double bytes = 4;

  void operator()() const {
    std::size_t const half = memory_.bytes() / 2;
    device_.copy(static_cast<char*>(memory_.data()) + half, memory_.data(), half);
  }

 private:
  keel::detail::Device<keel::Cuda> device_{cuda};
  keel::detail::Buffer<keel::Cuda> memory_;
};

/// The two kernels of a step, each alone and under any tuning.
template <keel::StatePolicy State>
class StepKernels {
 public:
  explicit StepKernels(Arrays<State> const& arrays, State state = {})
      : rows_{segment_of(arrays)},
        chunks_(device_, table_.get().chunks),
        update_{&orders_.get()->decision, &orders_.get()->coefficients, &orders_.get()->settings,
                keel::detail::rng_seed(state), false} {
    keel::AdamW const rule;
    Orders const orders{
        {.apply = true, .update = 1}, rule.prepare({rule.lr, 1, true}), {.active = true}};
    device_.upload(orders_.get(), &orders, sizeof orders);
  }

  template <TuningOf<StatsTuning> Tuned = TunedStatistics>
  void statistics(StatsTuning const& tuning = Tuned::on(architecture())) const {
    keel::detail::launch_stats<bfloat16, Tuned>(target, tuning, table_.get(), chunks_.get(),
                                                record_.get());
  }

  template <TuningOf<ElementwiseTuning> Tuned = TunedUpdate>
  void update(ElementwiseTuning const& tuning = Tuned::on(architecture())) const {
    keel::detail::launch_elementwise<Tuned>(target, tuning, table_.get(), update_, tally_.get());
  }

  /// The bytes of what statistics have found since the last call.
  [[nodiscard]] std::vector<std::byte> take_record() const {
    constexpr std::int64_t size = sizeof(keel::detail::GradRecord);
    auto bytes = fetch(device_, reinterpret_cast<std::byte const*>(record_.get()), size);
    device_.zero(record_.get(), size);
    return bytes;
  }

  keel::detail::LaunchTarget target = keel::detail::Device<keel::Cuda>(cuda).target();

  static int architecture() { return 10 * device_properties().major + device_properties().minor; }

 private:
  using Segment = keel::detail::Segment;
  template <std::copyable T>
  using Results = keel::detail::Results<keel::Cuda, T>;

  struct Orders {
    keel::detail::Decision decision;
    keel::AdamW::Coefficients coefficients;
    keel::detail::TensorSettings settings;
  };

  static Segment segment_of(Arrays<State> const& arrays) {
    Segment segment = keel::detail::segment_to_measure(arrays.grads, arrays.count);
    segment.weights = arrays.weights;
    segment.weight_type = keel::DType::bf16;
    segment.master = arrays.master;
    std::ranges::copy(arrays.slots, segment.slots);
    std::ranges::copy(arrays.slot_scales, segment.slot_scales);
    return segment;
  }

  keel::detail::Device<keel::Cuda> device_{cuda};
  std::array<Segment, 2> rows_;  ///< A second, empty one keeps the table in memory, as a step's is.
  keel::detail::CallTable<keel::Cuda, Segment> table_{device_, rows_};
  Results<keel::detail::ChunkStats> chunks_;
  Results<keel::detail::GradRecord> record_{device_};
  Results<keel::detail::ElementSummary> tally_{device_};
  Results<Orders> orders_{device_};
  keel::detail::DecidedUpdate<keel::AdamW, State, bfloat16, bfloat16> update_;
};

}  // namespace bench
