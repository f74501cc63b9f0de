#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <keel/quantize.hpp>

#include "support/timer.hpp"

namespace bench {

/// What a same-bytes loop moves for each element.
struct Traffic {
  int read_halves;  ///< Half bytes, for fp4's sake.
  int written_halves;
  bool measures = false;  ///< Whether a pass that only reads comes first.
};

struct CastCase {
  std::string name;
  Traffic traffic;
  double scale_bytes;  ///< For each element. The loop leaves them out, and is charged for them.
  Work work;

  [[nodiscard]] double loop_bytes() const {
    return (traffic.read_halves * (traffic.measures ? 2 : 1) + traffic.written_halves) / 2.0;
  }
};

/// A bf16 matrix with a bell's distribution, and room for all that casts make of it. Every cast
/// counts, and block scales are in cuBLASLt's layouts.
template <keel::Backend B>
class CastSubject {
 public:
  CastSubject(B backend, keel::MatrixShape shape)
      : backend_(backend),
        device_(backend),
        shape_(shape),
        count_(static_cast<std::size_t>(shape.rows * shape.cols)),
        room_((count_ + static_cast<std::size_t>(512 * (shape.rows + shape.cols))) / 256 * 256),
        source_(device_, 2 * count_, keel::detail::Lifetime::state),
        results_(device_, 6 * room_ + 512, keel::detail::Lifetime::state) {
    std::vector<keel::bfloat16> values(count_);
    for (std::size_t i = 0; i < count_; ++i) {
      std::uint64_t const bits = keel::detail::mix(i);
      std::uint64_t const sum = (bits & 0x1fffff) + (bits >> 21 & 0x1fffff) + (bits >> 43);
      values[i] = static_cast<float>(sum) * 0x1p-20F - 3;
    }
    device_.upload(source_.data(), values.data(), source_.bytes());
    clear();
  }

  [[nodiscard]] std::int64_t count() const { return shape_.rows * shape_.cols; }
  [[nodiscard]] void const* source() const { return source_.data(); }
  /// As large as the source, and read by no case.
  [[nodiscard]] void* restored() const { return part<void>(4); }
  void use(B backend) { backend_ = backend; }

  void clear() const {
    device_.zero(results_.data(), results_.bytes());
    device_.store(part<keel::TensorScale>(6) + 1, keel::TensorScale{128, 1.0F / 128});
  }

  /// All that the cases have written, counts included.
  [[nodiscard]] std::vector<std::uint8_t> bits() const {
    auto all = keel::detail::fetch(device_, part<std::uint8_t>(0),
                                   static_cast<std::int64_t>(results_.bytes()));
    // A `TensorScale`'s padding may hold anything.
    for (std::size_t i = 0; i < 2 * sizeof(keel::TensorScale); ++i)
      if (i % alignof(keel::TensorScale) >= sizeof(float)) all[6 * room_ + i] = 0;
    return all;
  }

  /// Each inverse follows the cast whose result it reads.
  [[nodiscard]] std::vector<CastCase> cases() const {
    using namespace keel;
    constexpr ScaleLayout tiled = ScaleLayout::cublaslt;
    auto* const tensor = part<TensorScale>(6);
    DelayedScale<e4m3> const delayed{tensor + 1, nullptr};
    std::vector<CastCase> all;
    add(all, "delayed", {4, 2}, 0, [&](int i) { return DelayedFp8{part<e4m3>(i), delayed}; });
    all.push_back({"delayed, stochastic", {4, 2}, 0, [=, this] {
                     quantize(backend_, DelayedFp8{part<e4m3>(0), delayed}, values(), shape_,
                              {counts(), 1});
                   }});
    all.push_back({"transpose_codes", {2, 2}, 0, [this] {
                     transpose_codes(backend_, part<e4m3>(1), part<e4m3>(0), shape_);
                   }});
    add(all, "current", {4, 2, true}, 0, [&](int i) { return TensorFp8{part<e4m3>(i), tensor}; });
    add(all, "rows", {4, 2}, 0, [&](int i) { return RowFp8{part<e4m3>(i), part<float>(2 + i)}; });
    add(all, "blocks of 128", {4, 2}, 4.0 / 128,
        [&](int i) { return BlockFp8{part<e4m3>(i), part<float>(2 + i), tiled}; });
    add(all, "MXFP8", {4, 2}, 1.0 / 32,
        [&](int i) { return Mxfp8{part<e4m3>(i), part<e8m0>(2 + i), tiled}; });
    add(all, "NVFP4", {4, 1, true}, 1.0 / 16,
        [&](int i) { return Nvfp4{part<keel::e2m1x2>(i), part<e4m3>(2 + i), tensor, tiled}; });
    return all;
  }

 private:
  /// Two parts each hold codes, scales and restored values, and then come the small things.
  template <class T>
  [[nodiscard]] T* part(int index) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(results_.data()) +
                                static_cast<std::size_t>(index) * room_);
  }
  [[nodiscard]] keel::CastCounts* counts() const { return part<keel::CastCounts>(6) + 8; }
  [[nodiscard]] auto values() const { return static_cast<keel::bfloat16 const*>(source()); }

  template <std::invocable<int> View>
  void add(std::vector<CastCase>& all, std::string const& name, Traffic traffic, double scale_bytes,
           View view) const {
    auto const first = view(0);
    auto const second = view(1);
    all.push_back({name, traffic, scale_bytes,
                   [=, this] { keel::quantize(backend_, first, values(), shape_, {counts()}); }});
    // A column's scale needs a pass of its own.
    Traffic const twice{4, 2 * traffic.written_halves, traffic.measures || name == "rows"};
    all.push_back({name + ", and transposed", twice, 2 * scale_bytes, [=, this] {
                     keel::quantize(backend_, first, second, values(), shape_, {counts()});
                   }});
    all.push_back({name + ", inverse", {traffic.written_halves, 4}, scale_bytes, [=, this] {
                     keel::dequantize(backend_, part<keel::bfloat16>(4), first, shape_);
                   }});
  }

  B backend_;
  keel::detail::Device<B> device_;
  keel::MatrixShape shape_;
  std::size_t count_;
  std::size_t room_;
  keel::detail::Buffer<B> source_;
  keel::detail::Buffer<B> results_;
};

/// A cast beside `move(to, from, count, traffic)`.
template <keel::Backend B, std::invocable<void*, void const*, std::int64_t, Traffic> Move>
Pair beside_same_bytes(CastSubject<B> const& subject, CastCase const& cast, Move move) {
  double const bytes = cast.loop_bytes() + cast.scale_bytes;
  void* const to = subject.restored();
  return {bytes * static_cast<double>(subject.count()), cast.work,
          [&subject, to, move, traffic = cast.traffic] {
            if (traffic.measures) move(to, subject.source(), subject.count(), Traffic{4, 0});
            move(to, subject.source(), subject.count(), traffic);
          },
          cast.loop_bytes() / bytes};
}

}  // namespace bench
