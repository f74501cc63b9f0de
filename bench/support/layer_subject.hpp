#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include <keel/layers.hpp>

#include "support/compare.hpp"

namespace bench {

using keel::bfloat16;

/// Moves a kernel's bytes with no arithmetic: reads `a`, and `b` unless it is null, and writes
/// `to`.
using MoveBytes =
    std::function<void(bfloat16* to, bfloat16 const* a, bfloat16 const* b, std::int64_t count)>;

/// bf16 activations, and every layer kernel on them at the row lengths of a GPT-2.
template <keel::Backend B>
class LayerSubject {
 public:
  LayerSubject(B backend, std::int64_t count)
      : backend_(backend), device_(backend), count_(count) {}

  void compare_all(std::string const& suffix, Timer timer, MoveBytes const& move) {
    auto const add = [&](std::string const& name, std::int64_t cols, bfloat16 const* second,
                         std::function<void(std::int64_t)> const& kernel) {
      std::int64_t const rows = count_ / cols;
      std::int64_t const count = rows * cols;
      compare(
          name + "/" + std::to_string(cols) + suffix,
          static_cast<double>(count * (second != nullptr ? 6 : 4)), timer, [=] { kernel(rows); },
          [=, this] { move(out_, x_, second, count); });
    };
    keel::Mask const mask = keel::Mask::none();  // Any other would skip some of the bytes.
    add("masked_softmax", keys, nullptr, [=, this](std::int64_t rows) {
      keel::masked_softmax(backend_, out_, x_, {1, 1, rows, keys}, mask, 0.125);
    });
    add("masked_softmax_backward", keys, dy_, [=, this](std::int64_t rows) {
      keel::masked_softmax_backward(backend_, out_, x_, dy_, {1, 1, rows, keys}, mask, 0.125);
    });
    add("layer_norm", width, nullptr, [this](std::int64_t rows) {
      keel::layer_norm(backend_, out_, x_, weight_, weight_, {rows, width}, 1e-5,
                       {.moments = moments_});
    });
    add("layer_norm_backward", width, dy_, [this](std::int64_t rows) {
      keel::layer_norm_backward(backend_, out_, dweight_, dweight_ + width, dy_, x_, weight_,
                                {rows, width}, 1e-5,
                                {.workspace = workspace_, .moments = moments_});
    });
    add("rms_norm", width, nullptr, [this](std::int64_t rows) {
      keel::rms_norm(backend_, out_, x_, weight_, {rows, width}, 1e-5, {.moments = moments_});
    });
    add("rms_norm_backward", width, dy_, [this](std::int64_t rows) {
      keel::rms_norm_backward(backend_, out_, dweight_, dy_, x_, weight_, {rows, width}, 1e-5,
                              {.workspace = workspace_, .moments = moments_});
    });
    add("log_softmax", padded, nullptr, [this](std::int64_t rows) {
      keel::log_softmax(backend_, out_, x_, {rows, classes, padded});
    });
    add("log_softmax_backward", padded, dy_, [this](std::int64_t rows) {
      keel::log_softmax_backward(backend_, out_, dy_, x_, {rows, classes, padded});
    });
    add("cross_entropy", padded, nullptr, [this](std::int64_t rows) {
      keel::cross_entropy_async(backend_, result_, out_, x_, targets_, {rows, classes, padded},
                                {.row_losses = losses_});
    });
    compare_options(suffix, timer);
  }

 private:
  static constexpr std::int64_t keys = 1024;
  static constexpr std::int64_t width = 768;
  static constexpr std::int64_t classes = 50257;
  static constexpr std::int64_t padded = 50304;

  /// Each compact mask beside its dense form, and z-loss beside the plain loss.
  void compare_options(std::string const& suffix, Timer timer) {
    keel::AttentionShape const shape{1, count_ / (keys * keys), keys, keys};
    auto const add = [&](std::string const& name, keel::Mask const& mask,
                         std::function<bool(std::int64_t, std::int64_t)> const& keeps) {
      std::vector<std::uint8_t> flags(keys * keys);
      for (std::int64_t i = 0; i < keys * keys; ++i)
        flags[static_cast<std::size_t>(i)] = keeps(i / keys, i % keys) ? 1 : 0;
      auto const attend = [=, this](keel::Mask const& by) -> Work {
        return [=, this] { keel::masked_softmax(backend_, out_, x_, shape, by, 0.125); };
      };
      compare(name + "_beside_dense" + suffix, static_cast<double>(count_ * 4), timer, attend(mask),
              attend(keel::Mask::keep(copy_of(flags).data(), {1, 1, keys, keys})));
    };
    constexpr int length = 256;
    add("documents",
        keel::Mask::causal() &
            keel::Mask::documents(copy_of<std::int32_t>({0, length, 2 * length, 3 * length, keys})),
        [](std::int64_t query, std::int64_t key) {
          return key <= query && key / length == query / length;
        });
    add("sliding_window", keel::Mask::sliding_window(length),
        [](std::int64_t query, std::int64_t key) { return key <= query && key > query - length; });

    auto const loss = [this](double z) -> Work {
      return [=, this] {
        keel::cross_entropy_async(backend_, result_, out_, x_, targets_,
                                  {count_ / padded, classes, padded},
                                  {.row_losses = losses_, .z_loss = z});
      };
    };
    compare("z_loss_beside_none" + suffix, static_cast<double>(count_ * 4), timer, loss(1e-4),
            loss(0));
  }

  template <std::copyable T>
  std::span<T const> copy_of(std::vector<T> const& values) {
    T* const data = zeros<T>(std::ssize(values));
    device_.upload(data, values.data(), values.size() * sizeof(T));
    return {data, values.size()};
  }

  template <std::copyable T>
  T* zeros(std::int64_t count) {
    auto const& memory = memory_.emplace_back(device_, static_cast<std::size_t>(count) * sizeof(T),
                                              keel::detail::Lifetime::state);
    device_.zero(memory.data(), memory.bytes());
    return static_cast<T*>(memory.data());
  }

  /// Values from 0 to `extreme`.
  bfloat16* filled(std::int64_t count, float extreme) {
    std::vector<bfloat16> tile(100003);
    for (std::size_t i = 0; i < tile.size(); ++i) {
      tile[i] = extreme * static_cast<float>(i * 7919 % 1000) / 1000;
    }
    auto* const data = zeros<bfloat16>(count);
    for (std::int64_t at = 0; at < count; at += std::ssize(tile)) {
      device_.upload(data + at, tile.data(),
                     static_cast<std::size_t>(std::min(std::ssize(tile), count - at)) * 2);
    }
    return data;
  }

  B backend_;
  keel::detail::Device<B> device_;
  std::int64_t count_;
  std::vector<keel::detail::Buffer<B>> memory_;
  bfloat16* x_ = filled(count_, -8);      // Also serves as logarithms of probabilities,
  bfloat16* dy_ = filled(count_, 0.01F);  // and this as probabilities.
  bfloat16* out_ = zeros<bfloat16>(count_);
  bfloat16* weight_ = filled(width, 1);
  bfloat16* dweight_ = zeros<bfloat16>(2 * width);
  std::size_t floats_ = keel::norm_workspace_size({count_ / width, width});
  std::span<float> workspace_{zeros<float>(static_cast<std::int64_t>(floats_)), floats_};
  keel::NormMoments* moments_ = zeros<keel::NormMoments>(count_ / width);
  std::int32_t* targets_ = zeros<std::int32_t>(count_ / padded);
  float* losses_ = zeros<float>(count_ / padded);
  keel::CrossEntropyResult* result_ = zeros<keel::CrossEntropyResult>(1);
};

}  // namespace bench
