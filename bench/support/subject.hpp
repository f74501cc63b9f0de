#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include <keel/keel.hpp>

#include "support/compare.hpp"

namespace bench {

using keel::bfloat16;

/// One bf16 tensor under AdamW with scaling and clipping. Baselines run on these same arrays.
template <keel::Backend B, keel::OverflowDetector Detector = keel::NonFinite>
class Subject {
 public:
  Subject(B backend, std::int64_t count)
      : backend_(backend),
        weights_(random_array(count, 1)),
        grads_(random_array(count, 2)),
        arrays_{static_cast<bfloat16*>(weights_.data()), static_cast<bfloat16*>(grads_.data()),
                count},
        opt_(backend, parameters()) {
    opt_.visit_state([&](keel::StateArray const& array) {
      if (array.field == "master") arrays_.master = static_cast<float*>(array.data);
      if (array.field == "slot0") arrays_.slots[0] = static_cast<float*>(array.data);
      if (array.field == "slot1") arrays_.slots[1] = static_cast<float*>(array.data);
    });
  }

  [[nodiscard]] keel::UpdateTensor<bfloat16> const& arrays() const { return arrays_; }

  /// `read` reads the gradients once, and `move` moves an update's bytes.
  void compare_all(std::string const& suffix, Timer timer, Work const& read, Work const& move) {
    auto const count = static_cast<double>(arrays_.count);
    compare(
        "reduction" + suffix, 2 * count, timer,
        [this] {
          benchmark::DoNotOptimize(keel::grad_stats(backend_, arrays_.grads, arrays_.count));
        },
        read);
    compare(
        "adamw" + suffix, 28 * count, timer,
        [this] { keel::update_async(backend_, keel::AdamW{}, arrays_); }, move);
    compare(
        "step" + suffix, 30 * count, timer, [this] { opt_.step_async(); },
        [=] {
          read();
          move();
        });
  }

  /// What the verdict costs: a step beside its two kernels alone.
  void compare_verdict(std::string const& name, Timer timer) {
    compare(
        name, 30 * static_cast<double>(arrays_.count), timer, [this] { opt_.step_async(2); },
        [this] {
          benchmark::DoNotOptimize(keel::grad_stats(backend_, arrays_.grads, arrays_.count));
          keel::update_async(backend_, keel::AdamW{}, arrays_);
        });
  }

  /// A skipped step would be fast and mean nothing.
  [[nodiscard]] bool never_skipped() const { return opt_.report().skips == 0; }

 private:
  using Buffer = keel::detail::Buffer<B>;

  [[nodiscard]] Buffer random_array(std::int64_t count, unsigned seed) const {
    keel::detail::Device<B> const device(backend_);
    Buffer memory(device, static_cast<std::size_t>(count) * 2, keel::detail::Lifetime::state);
    std::vector<bfloat16> piece(1 << 20);
    std::mt19937 generator(seed);
    std::normal_distribution<float> normal;
    for (bfloat16& value : piece) value = normal(generator);
    for (std::int64_t at = 0; at < count; at += std::ssize(piece)) {
      device.upload(static_cast<bfloat16*>(memory.data()) + at, piece.data(),
                    static_cast<std::size_t>(std::min(std::ssize(piece), count - at)) * 2);
    }
    return memory;
  }

  [[nodiscard]] keel::Parameters<bfloat16> parameters() const {
    keel::Parameters<bfloat16> params;
    params.add("w", arrays_.weights, arrays_.grads, arrays_.count);
    return params;
  }

  B backend_;
  Buffer weights_;
  Buffer grads_;
  keel::UpdateTensor<bfloat16> arrays_;
  keel::Optimizer<B, bfloat16, keel::AdamW, keel::DynamicScale, keel::ClipNorm, Detector> opt_;
};

}  // namespace bench
