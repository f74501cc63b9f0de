#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "support/arrays.hpp"

namespace bench {

/// bf16 tensors of equal size, end to end, with scaling and clipping. The rule is AdamW unless
/// `More` has another.
template <keel::Backend B, keel::StatePolicy State = keel::Fp32State,
          keel::OverflowDetector Detector = keel::NonFinite, std::semiregular... More>
class Subject {
 public:
  Subject(B backend, std::int64_t count, std::int64_t tensors = 1, State state = {},
          keel::Fp8Copy copy = {})
      : backend_(backend),
        count_(count),
        weights_(random_array(1)),
        grads_(random_array(2)),
        opt_(backend, parameters(tensors, copy), keel::DynamicScale{.cap = 65536}, state) {}

  void step() { opt_.step_async(2); }

  /// The bytes of the weights, masters and slots.
  [[nodiscard]] std::vector<std::byte> bits() const {
    std::vector<std::byte> all;
    for_each_array([&](void const* data, std::size_t bytes) {
      all.resize(all.size() + bytes);
      keel::detail::Device<B>(backend_).download(&all.back() + 1 - bytes, data, bytes);
    });
    return all;
  }

  void restore(std::vector<std::byte> const& bits) const {
    std::byte const* from = bits.data();
    for_each_array([&](void* data, std::size_t bytes) {
      keel::detail::Device<B>(backend_).upload(data, std::exchange(from, from + bytes), bytes);
    });
  }

  // The rest need one tensor. Baselines run on these same arrays.

  [[nodiscard]] Arrays<State> const& arrays() const { return arrays_; }
  void statistics() const { static_cast<void>(keel::grad_stats(backend_, grads(), count_)); }
  void update() const { keel::update_async(backend_, keel::AdamW{}, arrays_); }

  /// A skipped step would be fast and mean nothing.
  [[nodiscard]] bool never_skipped() const { return opt_.report().skips == 0; }

 private:
  using Buffer = keel::detail::Buffer<B>;

  [[nodiscard]] bfloat16* weights() const { return static_cast<bfloat16*>(weights_.data()); }
  [[nodiscard]] bfloat16* grads() const { return static_cast<bfloat16*>(grads_.data()); }

  template <std::invocable<void*, std::size_t> Visit>
  void for_each_array(Visit const& visit) const {
    visit(weights_.data(), weights_.bytes());
    opt_.visit_state([&](keel::StateArray const& array) {
      if (!array.tensor.empty()) visit(array.data, static_cast<std::size_t>(array.bytes));
    });
  }

  [[nodiscard]] Buffer random_array(unsigned seed) const {
    keel::detail::Device<B> const device(backend_);
    Buffer memory(device, static_cast<std::size_t>(count_) * 2, keel::detail::Lifetime::state);
    std::vector<bfloat16> piece(static_cast<std::size_t>(std::min<std::int64_t>(count_, 1 << 20)));
    std::mt19937 generator(seed);
    std::normal_distribution<float> normal;
    for (bfloat16& value : piece) value = normal(generator);
    for (std::int64_t at = 0; at < count_; at += std::ssize(piece)) {
      device.upload(static_cast<bfloat16*>(memory.data()) + at, piece.data(),
                    static_cast<std::size_t>(std::min(std::ssize(piece), count_ - at)) * 2);
    }
    return memory;
  }

  [[nodiscard]] keel::Parameters<bfloat16> parameters(std::int64_t tensors,
                                                      keel::Fp8Copy copy) const {
    keel::Parameters<bfloat16> params;
    std::int64_t const each = count_ / tensors;
    for (std::int64_t i = 0; i < tensors; ++i)
      params.add(std::to_string(i), weights() + i * each, grads() + i * each, each, {.fp8 = copy});
    return params;
  }

  B backend_;
  std::int64_t count_;
  Buffer weights_;
  Buffer grads_;
  keel::Optimizer<B, bfloat16, keel::DynamicScale, keel::ClipNorm, Detector, State, More...> opt_;
  Arrays<State> arrays_ = arrays_of<State>(opt_, weights(), grads(), count_);
};

/// One whose update also writes an fp8 copy.
template <keel::Backend B, keel::StatePolicy State = keel::Fp32State>
using CopyingSubject = Subject<B, State, keel::NonFinite, keel::Fp8>;

inline constexpr keel::Fp8Copy copy_kinds[] = {keel::Fp8Copy::per_tensor, keel::Fp8Copy::mxfp8};

}  // namespace bench
