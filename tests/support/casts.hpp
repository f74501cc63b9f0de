#pragma once

// Every scaled cast behind one interface, and a plain model of what each must give.

#if defined(__CUDACC__)
#include <keel/quantize.cuh>
#else
#include <keel/quantize.hpp>
#endif

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>

#include "support/array.hpp"

namespace test {

using keel::CastCounts;
using keel::e2m1;
using keel::e4m3;
using keel::e5m2;
using keel::e8m0;
using keel::MatrixShape;
using keel::ScaleLayout;
using keel::TensorScale;
using Codes = std::vector<std::uint8_t>;

/// Bytes in the back end's memory, `offset` bytes into an allocation that ends where they end.
class ByteArray {
 public:
  static constexpr std::uint8_t unwritten = 0xa5;

  explicit ByteArray(std::int64_t size, std::size_t offset = 0, std::uint8_t fill = unwritten)
      : memory_(device(), offset + static_cast<std::size_t>(size), keel::detail::Lifetime::state),
        offset_(offset) {
    Codes const all(memory_.bytes(), fill);
    device().upload(memory_.data(), all.data(), all.size());
  }

  template <class T>
  [[nodiscard]] T* as() const {
    return reinterpret_cast<T*>(static_cast<std::uint8_t*>(memory_.data()) + offset_);
  }

  [[nodiscard]] Codes get() const {
    return keel::detail::fetch(device(), as<std::uint8_t>(),
                               static_cast<std::int64_t>(memory_.bytes() - offset_));
  }

  template <class T>
  [[nodiscard]] T read() const {
    return keel::detail::fetch(device(), as<T>());
  }

  template <class T>
  void write(T const& value) const {
    device().upload(as<T>(), &value, sizeof value);
  }

 private:
  keel::detail::Buffer<Backend> memory_;
  std::size_t offset_;
};

enum class ScaleKind : std::uint8_t { current, delayed, row, block, mx, nv };

struct CastSetting {
  MatrixShape shape;
  ScaleLayout layout = ScaleLayout::row_major;
  bool floor = false;
  std::optional<std::uint64_t> seed = std::nullopt;
  float delayed = 1;
  std::size_t offset = 0;  ///< Of every array, in its elements.
};

inline std::uint32_t bits_of(float x) {
  return keel::detail::opaque(std::bit_cast<std::uint32_t>(x));
}
inline bool is_nan(float x) { return (bits_of(x) & 0x7fffffffU) > 0x7f800000U; }

/// A quantized matrix, on the host.
struct Coded {
  Codes codes;
  Codes scales;
  TensorScale tensor = {1, 1};
  CastCounts counts = {};
  std::vector<float> restored = {};
};

inline std::array<std::uint64_t, 5> words_of(CastCounts c) {
  return {c.elements, c.saturated, c.flushed, c.non_finite, c.amax_bits};
}

template <class T>
std::vector<T> transposed(std::vector<T> const& x, MatrixShape shape) {
  std::vector<T> result(x.size());
  for (std::int64_t i = 0; i < std::ssize(x); ++i)
    result.data()[i % shape.cols * shape.rows + i / shape.cols] = x.data()[i];
  return result;
}

/// One cast, of `T` to `Code`.
template <ScaleKind S, class Code, keel::Element T>
struct CastKind {
  using Source = T;
  static constexpr bool one_scale = S == ScaleKind::current || S == ScaleKind::delayed;
  static constexpr bool has_tensor_scale = one_scale || S == ScaleKind::nv;
  static constexpr std::int64_t scale_bytes = S == ScaleKind::mx || S == ScaleKind::nv ? 1 : 4;

  static std::int64_t code_bytes(MatrixShape shape) {
    return S == ScaleKind::nv ? keel::nvfp4_code_count(shape) : shape.rows * shape.cols;
  }

  static std::int64_t scale_count(MatrixShape shape, ScaleLayout layout) {
    if (S == ScaleKind::block) return keel::block_scale_count(shape, layout);
    if (S == ScaleKind::mx) return keel::mxfp8_scale_count(shape, layout);
    if (S == ScaleKind::nv) return keel::nvfp4_scale_count(shape, layout);
    return S == ScaleKind::row && shape.cols > 0 ? shape.rows : 0;
  }

  /// Its arrays in the back end's memory.
  struct Arrays {
    ByteArray codes;
    ByteArray scales;

    Arrays(MatrixShape shape, CastSetting const& s)
        : codes(code_bytes(shape), s.offset),
          scales(scale_count(shape, s.layout) * scale_bytes, s.offset * scale_bytes) {}

    [[nodiscard]] auto view(TensorScale* tensor, CastSetting const& s) const {
      if constexpr (S == ScaleKind::current) {
        return keel::TensorFp8{codes.as<Code>(), tensor};
      } else if constexpr (S == ScaleKind::delayed) {
        return keel::DelayedFp8{codes.as<Code>(), keel::DelayedScale<Code>{tensor, nullptr}};
      } else if constexpr (S == ScaleKind::row) {
        return keel::RowFp8{codes.as<Code>(), scales.as<float>()};
      } else if constexpr (S == ScaleKind::block) {
        return keel::BlockFp8{codes.as<Code>(), scales.as<float>(), s.layout};
      } else if constexpr (S == ScaleKind::mx) {
        return keel::Mxfp8{codes.as<Code>(), scales.as<e8m0>(), s.layout,
                           s.floor ? keel::MxRounding::floor : keel::MxRounding::up};
      } else {
        return keel::Nvfp4{codes.as<keel::e2m1x2>(), scales.as<e4m3>(), tensor, s.layout};
      }
    }
  };

  /// The copies that were asked for. Both have the counts of the whole call.
  static std::array<Coded, 2> run(Backend path, std::vector<T> const& x, CastSetting const& s,
                                  bool straight = true, bool turned = false) {
    Array<T> const from(x, s.offset);
    Arrays const copies[] = {{s.shape, s}, {s.shape.transposed(), s}};
    ByteArray const tensor(sizeof(TensorScale));
    ByteArray const counts(sizeof(CastCounts), 0, 0);
    if (S == ScaleKind::delayed) tensor.write(TensorScale{s.delayed, 1 / s.delayed});
    auto const view = [&](int i) { return copies[i].view(tensor.as<TensorScale>(), s); };
    keel::QuantizeOptions const options{counts.as<CastCounts>(), s.seed};
    if (straight && turned) {
      keel::quantize(path, view(0), view(1), from.data(), s.shape, options);
    } else if (straight) {
      keel::quantize(path, view(0), from.data(), s.shape, options);
    } else {
      keel::quantize_transposed(path, view(1), from.data(), s.shape, options);
    }
    std::array<Coded, 2> results;
    for (unsigned i = 0; i < 2; ++i) {
      results[i] = {copies[i].codes.get(), copies[i].scales.get(), tensor.read<TensorScale>(),
                    counts.read<CastCounts>()};
    }
    if (straight && !turned) {
      Array<T> const back(std::vector<T>(x.size()), s.offset);
      keel::dequantize(path, back.data(), view(0), s.shape);
      results[0].restored = back.floats();
    }
    return results;
  }

  /// One element at a time, with the types' own conversions.
  static Coded model(std::vector<T> const& values, CastSetting const& s) {
    std::vector<float> const x(values.begin(), values.end());
    auto const [rows, cols] = s.shape;
    Coded out{Codes(static_cast<std::size_t>(code_bytes(s.shape))),
              Codes(static_cast<std::size_t>(scale_count(s.shape, s.layout) * scale_bytes))};
    float const amax = finite_amax(x.data(), rows * cols);
    out.counts = {x.size(), 0, 0, 0, bits_of(amax)};
    out.tensor = tensor_scale(amax, s);
    out.restored.resize(x.size());
    std::int64_t const size = S == ScaleKind::nv      ? 16
                              : S == ScaleKind::mx    ? 32
                              : S == ScaleKind::block ? 128
                                                      : cols;
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t first = 0; first < cols; first += size) {
        float const* const block = x.data() + row * cols + first;
        std::int64_t const length = std::min(size, cols - first);
        auto [stored, multiplier, factor] = block_scale(finite_amax(block, length), out.tensor, s);
        if (S == ScaleKind::nv && !std::all_of(block, block + length, is_finite)) {
          stored = 0x7f;
          factor = not_a_number();
        }
        if (!one_scale) {
          std::memcpy(out.scales.data() + scale_bytes * place(row, first / size, size, s), &stored,
                      scale_bytes);
        }
        for (std::int64_t col = first; col < first + length; ++col) {
          std::int64_t const index = row * cols + col;
          Code const code = round(x.data()[index], multiplier, index, s, out.counts);
          float const value = keel::math::mul(static_cast<float>(code), factor);
          out.restored.data()[index] = T(S == ScaleKind::nv ? value * out.tensor.inverse : value);
          if constexpr (S == ScaleKind::nv) {
            out.codes.data()[row * ((cols + 1) / 2) + col / 2] |=
                static_cast<std::uint8_t>(code.bits << (col % 2 * 4));
          } else {
            out.codes.data()[index] = code.bits;
          }
        }
      }
    }
    return out;
  }

 private:
  struct BlockScale {
    std::uint32_t stored;
    float multiplier;
    float factor;
  };

  static float largest() { return static_cast<float>(std::numeric_limits<Code>::max()); }
  static bool is_finite(float x) { return keel::math::is_finite(x); }

  static float divide(float a, float b) {
    float const volatile divisor = b;
    float const volatile result = a / divisor;
    return result;
  }

  static float finite_amax(float const* x, std::int64_t count) {
    float amax = 0;
    for (std::int64_t i = 0; i < count; ++i)
      if (is_finite(x[i])) amax = std::max(amax, std::abs(x[i]));
    return amax;
  }

  static TensorScale tensor_scale(float amax, CastSetting const& s) {
    if (S == ScaleKind::delayed) return {s.delayed, 1 / s.delayed};
    if (amax == 0) return {1, 1};
    if (S == ScaleKind::nv) {
      float const inverse = std::max(divide(amax, 2688), 0x1p-118F);
      return {divide(1, inverse), inverse};
    }
    float const scale = std::min(divide(largest(), amax), 0x1p126F);
    return {scale, divide(1, scale)};
  }

  static BlockScale block_scale(float amax, TensorScale tensor, CastSetting const& s) {
    if (one_scale) return {0, tensor.scale, tensor.inverse};
    if (S == ScaleKind::nv) {
      e4m3 const scale = e4m3::saturating(divide(divide(amax, 6), tensor.inverse));
      auto const value = static_cast<float>(scale);
      return {scale.bits, value == 0 ? 0 : divide(tensor.scale, value), value};
    }
    if (S == ScaleKind::mx) {
      int power = amax == 0 ? -127 : std::max(std::ilogb(amax) - std::ilogb(largest()), -127);
      if (!s.floor && amax > std::ldexp(double{largest()}, power)) ++power;
      return {static_cast<std::uint32_t>(power + 127), std::ldexp(1.0F, -power),
              std::ldexp(1.0F, power)};
    }
    float const scale = std::max(divide(amax, largest()), 0x1p-126F);
    return {bits_of(scale), divide(1, scale), scale};
  }

  static std::int64_t place(std::int64_t r, std::int64_t c, std::int64_t size,
                            CastSetting const& s) {
    std::int64_t const blocks = (s.shape.cols + size - 1) / size;
    if (S == ScaleKind::row || s.layout == ScaleLayout::row_major) return r * blocks + c;
    if (S == ScaleKind::block) return c * ((s.shape.rows + 3) / 4 * 4) + r;
    return 512 * (r / 128 * ((blocks + 3) / 4) + c / 4) + 16 * (r % 32) + 4 * (r % 128 / 32) +
           c % 4;
  }

  static Code round(float x, float multiplier, std::int64_t index, CastSetting const& s,
                    CastCounts& counts) {
    if (!is_finite(x)) {
      ++counts.non_finite;
      return Code(x);
    }
    float const scaled = keel::math::mul(x, multiplier);
    Code code = Code::saturating(scaled);
    float const size = std::abs(scaled);
    if (s.seed && size < largest()) {
      auto const value = [](unsigned bits) {
        return double{static_cast<float>(Code::from_bits(static_cast<std::uint8_t>(bits)))};
      };
      unsigned const sign = code.bits & (1U << Code::format::sign_place);
      unsigned below = code.bits - sign;
      if (value(below) > size) --below;
      double const share = (size - value(below)) / (value(below + 1) - value(below));
      auto const rng = keel::RoundingRng::of({static_cast<std::int64_t>(*s.seed)}, 0, 0, 0);
      auto const draw =
          rng.add_to({{0}}, keel::detail::Access<keel::detail::Scalar>{index}).lane[0];
      bool const up = std::nearbyint(share * 65536) + draw >= 65536;
      code = Code::from_bits(static_cast<std::uint8_t>(sign | (below + (up ? 1 : 0))));
    }
    counts.saturated +=
        (S == ScaleKind::nv ? size >= 7 : !is_finite(static_cast<float>(Code(size))));
    counts.flushed += (bits_of(x) << 1) != 0 && static_cast<float>(code) == 0;
    return code;
  }
};

/// Values of both signs whose sizes span many powers of two, with some zeros.
template <keel::Element T>
std::vector<T> spread_values(MatrixShape shape, unsigned seed) {
  std::mt19937 generator(seed);
  std::vector<T> values(static_cast<std::size_t>(shape.rows * shape.cols));
  int power = 0;
  for (T& value : values) {
    if (generator() % 40 == 0) power = static_cast<int>(generator() % 24) - 14;
    int const drop = generator() % 8 == 0 ? static_cast<int>(generator() % 20) : 0;
    double const x = std::ldexp(static_cast<double>(generator()) * 0x1p-31 - 1, power - drop);
    value = static_cast<float>(generator() % 50 == 0 ? 0 : x);
  }
  return values;
}

inline bool same_values(std::vector<float> const& a, std::vector<float> const& b) {
  return std::ranges::equal(
      a, b, [](float x, float y) { return bits_of(x) == bits_of(y) || (is_nan(x) && is_nan(y)); });
}

/// Checks the straight copy, and with `turned` the transposed one with and without it.
template <class Kind>
void check_cast(std::vector<typename Kind::Source> const& x, CastSetting const& s, bool turned,
                std::vector<Backend> const& ways = paths()) {
  Coded const first = Kind::model(x, s);
  CastSetting other = s;
  other.shape = s.shape.transposed();
  Coded second = first;
  CastCounts both = first.counts;
  if (Kind::one_scale) {
    second.codes = transposed(first.codes, s.shape);
  } else if (turned) {
    second = Kind::model(transposed(x, s.shape), other);
    both.merge(second.counts);
  }
  auto const check = [](Coded const& got, Coded const& wanted, CastCounts counts) {
    CHECK((got.codes == wanted.codes));
    CHECK((got.scales == wanted.scales));
    CHECK(words_of(got.counts) == words_of(counts));
    if (!Kind::has_tensor_scale) return;
    CHECK(got.tensor.scale == wanted.tensor.scale);
    CHECK(got.tensor.inverse == wanted.tensor.inverse);
  };
  for (Backend const& path : ways) {
    INFO(describe(path) << ", " << s.shape.rows << " x " << s.shape.cols << ", offset " << s.offset
                        << ", cuBLASLt's layout " << (s.layout == ScaleLayout::cublaslt)
                        << ", stochastic " << s.seed.has_value());
    Coded const alone = Kind::run(path, x, s)[0];
    check(alone, first, first.counts);
    CHECK(same_values(alone.restored, first.restored));
    if (!turned) continue;
    auto const pair = Kind::run(path, x, s, true, true);
    check(pair[0], first, both);
    check(pair[1], second, both);
    check(Kind::run(path, x, s, false, true)[1], second, second.counts);
  }
}

// Each scaling, format and source type is here, but not each mixture: all are kernels to compile.
using CurrentCast = CastKind<ScaleKind::current, e4m3, bfloat16>;
using DelayedCast = CastKind<ScaleKind::delayed, e5m2, half>;
using RowCast = CastKind<ScaleKind::row, e4m3, bfloat16>;
using BlockCast = CastKind<ScaleKind::block, e4m3, bfloat16>;
using MxCast = CastKind<ScaleKind::mx, e4m3, float>;
using WideMxCast = CastKind<ScaleKind::mx, e5m2, float>;
using NvCast = CastKind<ScaleKind::nv, e2m1, float>;

}  // namespace test
