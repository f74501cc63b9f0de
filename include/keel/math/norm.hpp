#pragma once

#include <cstdint>

#include <keel/math/rows.hpp>

// LayerNorm, which is `Centred`, and RMSNorm, which is not.
namespace keel::detail {

/// A row's own origin and unit, in which its squares can neither cancel nor overflow.
template <bool Centred>
struct Frame {
  float origin = 0;  ///< The mean, as nearly as one pass and one float can give it.
  float unit = 1;    ///< A power of two.

  /// The first pass. Distances from `pivot`, an element of the row, make a constant row exact.
  KEEL_DETAIL_ANY_SPACE
  template <RowTeam Team, ColumnFunction Values>
  KEEL_HD KEEL_INLINE Frame(Team const& team, Values const& x, float pivot, float cols) {
    float spread = 0;
    if constexpr (Centred) {
      float const per_column = math::div(1.0F, cols);
      float const half_pivot = math::mul(pivot, -0.5F);
      auto const found = team.template reduce<1, 1>([&](auto at) KEEL_DETAIL_INLINED {
        using V = typename decltype(at)::Value;
        // Halves cannot overflow.
        V half_distance = settled(math::fma(x(at), 0.5F, V(half_pivot)));
        return terms(half_distance * per_column, math::abs(half_distance));
      });
      origin = math::fma(2.0F, found.lane[0], pivot);
      spread = found.lane[1];
    } else {
      auto const sizes = [&](auto at) KEEL_DETAIL_INLINED { return terms(math::abs(x(at))); };
      spread = team.template reduce<0, 1>(sizes).lane[0];
    }
    std::uint32_t const exponent = magnitude_bits(spread) >> 23;
    if (exponent >= 127 + 40) unit = bit_cast<float>((254 - least(exponent, 253U)) << 23);
    shift_ = math::mul(origin, -unit);
  }

  template <math::Value V>
  KEEL_HD KEEL_INLINE V operator()(V x) const {
    return Centred ? settled(math::fma(x, unit, V(shift_))) : x * unit;
  }

 private:
  float shift_ = 0;
};

/// The mean and the reciprocal deviation of a row in its `Frame`.
template <bool Centred>
struct Moments {
  float mean;
  float rstd;

  KEEL_HD KEEL_INLINE Moments(float sum, float squares, float cols, float eps, float unit)
      : mean(math::div(sum, cols)) {
    float const variance = math::fma(-mean, mean, math::div(squares, cols));
    float const floor = math::mul(math::mul(eps, unit), unit);
    rstd = math::div(1.0F,
                     math::sqrt(math::add(math::if_less(variance, 0.0F, 0.0F, variance), floor)));
  }

  template <math::Value V>
  KEEL_HD KEEL_INLINE V operator()(V framed) const {
    return (Centred ? framed - mean : framed) * rstd;
  }
};

/// Runs of consecutive rows. A team takes a whole run, so it reads the weights once for all.
struct RowGroups {
  std::int64_t rows;
  std::int64_t size;

  [[nodiscard]] KEEL_HD std::int64_t count() const { return ceil_div(rows, size); }
  [[nodiscard]] KEEL_HD std::int64_t end(std::int64_t group) const {
    return least((group + 1) * size, rows);
  }
};

template <bool Centred, Element Y, Element X, Element W>
struct Norm {
  static constexpr Teams teams = Teams::by_width;

  Y* y;
  X const* x;
  W const* weight;
  W const* bias;  ///< These three may be null.
  float* means;
  float* rstds;
  RowGroups groups;
  int cols;
  float eps;

  KEEL_DETAIL_ANY_SPACE
  template <RowTeam Team>
  KEEL_HD KEEL_INLINE void operator()(Team const& whole, std::int64_t group) const {
    Team team = whole.over(0, cols);
    auto const width = static_cast<float>(cols);
    auto weights = team.read(weight);
    auto biases = team.read(Centred ? bias : nullptr);
    for (std::int64_t row = group * groups.size; row < groups.end(group); ++row) {
      float const pivot = Centred ? bit_cast<float>(load_bits(x + row * cols)) : 0.0F;
      auto values = team.read(x + row * cols);
      Frame<Centred> frame(team, values, pivot, width);
      auto const sums = team.template reduce<Centred ? 2 : 1, 0>([&](auto at) KEEL_DETAIL_INLINED {
        at.expect(y + row * cols);
        auto d = frame(values(at));
        if constexpr (Centred) {
          return terms(d * d, d);
        } else {
          return terms(d * d);
        }
      });
      Moments<Centred> moments(Centred ? sums.lane[Centred ? 1 : 0] : 0.0F, sums.lane[0], width,
                               eps, frame.unit);
      team.each([&](auto at) KEEL_DETAIL_INLINED {
        at.expect(x + (row + 1) * cols);
        auto normal = moments(frame(values(at)));
        if (Centred && bias != nullptr) {
          at.store(y + row * cols, math::fma(normal, weights(at), biases(at)));
        } else {
          at.store(y + row * cols, normal * weights(at));
        }
      });
      if (means == nullptr && rstds == nullptr) continue;
      team.once([&] {
        if (means != nullptr) {
          means[row] = math::add(frame.origin, math::div(moments.mean, frame.unit));
        }
        if (rstds != nullptr) rstds[row] = math::mul(moments.rstd, frame.unit);
      });
    }
  }
};

/// Finds each row's moments again, from values that it has to read anyway: a saved fp32 mean would
/// have lost the digits that matter under a large offset.
template <bool Centred, Element DX, Element DY, Element X, Element W>
struct NormBackward {
  static constexpr Teams teams = Teams::by_width;

  DX* dx;
  float* weight_sums;  ///< A row for each group.
  float* bias_sums;    ///< The same, if `Centred`.
  DY const* dy;
  X const* x;
  W const* weight;
  RowGroups groups;
  int cols;
  float eps;
  bool add_to_dx;

  KEEL_DETAIL_ANY_SPACE
  template <RowTeam Team>
  KEEL_HD KEEL_INLINE void operator()(Team const& whole, std::int64_t group) const {
    Team team = whole.over(0, cols);
    auto const width = static_cast<float>(cols);
    auto weights = team.read(weight);
    auto dweight = team.sums(weight_sums + group * cols);
    auto dbias = team.sums(Centred ? bias_sums + group * cols : nullptr);
    for (std::int64_t row = group * groups.size; row < groups.end(group); ++row) {
      float const pivot = Centred ? bit_cast<float>(load_bits(x + row * cols)) : 0.0F;
      auto values = team.read(x + row * cols);
      auto grads = team.read(dy + row * cols);
      Frame<Centred> frame(team, values, pivot, width);
      auto const sums = team.template reduce<Centred ? 4 : 2, 0>([&](auto at) KEEL_DETAIL_INLINED {
        at.expect(dx + row * cols);
        at.expect(x + (row + 1) * cols);
        auto d = frame(values(at));
        auto g = grads(at) * weights(at);
        if constexpr (Centred) {
          return terms(d * d, g * d, d, g);
        } else {
          return terms(d * d, g * d);
        }
      });
      Moments<Centred> moments(Centred ? sums.lane[Centred ? 2 : 0] : 0.0F, sums.lane[0], width,
                               eps, frame.unit);
      // dx is g less its parts along the constant row and along the normalised one.
      float const level = Centred ? math::div(sums.lane[Centred ? 3 : 0], width) : 0.0F;
      float const slope =
          math::mul(math::fma(-moments.mean, level, math::div(sums.lane[1], width)), moments.rstd);
      float const rstd = math::mul(moments.rstd, frame.unit);
      team.each([&](auto at) KEEL_DETAIL_INLINED {
        at.expect(dy + (row + 1) * cols);
        auto normal = moments(frame(values(at)));
        auto grad = grads(at);
        auto change = math::fma(normal, -slope, grad * weights(at) - level) * rstd;
        if (add_to_dx) change += at.load(dx + row * cols);
        at.store(dx + row * cols, change);
        dweight.add(at, grad * normal);
        if constexpr (Centred) dbias.add(at, grad);
      });
    }
    team.flush(dweight);
    if constexpr (Centred) team.flush(dbias);
  }
};

/// Adds runs of `fan_in` rows, in order. An item is `chunk` columns of one run.
template <Element G>
struct ColumnSums {
  static constexpr Teams teams = Teams::warps;
  static constexpr int chunk = 128;
  static constexpr int fan_in = 32;

  G* to;  ///< A run's sum goes where its first row lies in `from`, which this may be.
  float const* from;
  std::int64_t rows;
  std::int64_t stride;
  int cols;
  bool add;

  [[nodiscard]] RowPlan plan() const {
    return {greatest<std::int64_t>(ceil_div(rows, fan_in), 1) * ceil_div(cols, chunk), chunk,
            least<std::int64_t>(rows, fan_in)};
  }

  KEEL_DETAIL_ANY_SPACE
  template <RowTeam Team>
  KEEL_HD KEEL_INLINE void operator()(Team const& team, std::int64_t item) const {
    std::int64_t const chunks = ceil_div(cols, chunk);
    std::int64_t const first = item / chunks * fan_in;
    std::int64_t const last = least(first + fan_in, rows);
    int const column = static_cast<int>(item % chunks) * chunk;
    G* const out = to + first * stride + column;
    team.over(0, least(cols - column, int{chunk})).each([&](auto at) KEEL_DETAIL_INLINED {
      typename decltype(at)::Value sum = 0.0F;
      for (std::int64_t row = first; row < last; ++row)
        sum += at.load(from + row * stride + column);
      at.store(out, add ? at.load(out) + sum : sum);
    });
  }
};

}  // namespace keel::detail
