#pragma once

#include <cstdint>

#include <keel/math/detail/layers/rows.hpp>

namespace keel {

/// All that a norm's forward pass found of one row, for its backward pass. A mean in one float
/// would lose the digits that matter under a large offset.
struct NormMoments {
  float origin;  ///< The other moments are of (x - origin) * unit.
  float unit;    ///< A power of two.
  float mean;
  float rstd;
};

}  // namespace keel

// LayerNorm, which is `Centred`, and RMSNorm, which is not.
namespace keel::detail {

/// The terms of each factor times `framed`, and if `Centred` then of each factor alone.
template <bool Centred, math::Value V, std::same_as<V>... Factors>
KEEL_HD KEEL_INLINE auto products(V framed, Factors... factors) {
  if constexpr (Centred) {
    return terms(factors * framed..., factors...);
  } else {
    return terms(factors * framed...);
  }
}

/// A row's own origin and unit, in which its squares can neither cancel nor overflow.
template <bool Centred>
struct Frame {
  float origin;  ///< The mean, as nearly as one pass and one float can give it.
  float unit;
  float shift;

  KEEL_HD KEEL_INLINE static Frame of(float origin, float unit) {
    return {origin, unit, math::mul(origin, -unit)};
  }

  /// The first pass. Distances from an element of the row make a constant row exact.
  KEEL_DETAIL_ANY_SPACE
  template <RowTeam Team, ColumnFunction Values, Element X>
  KEEL_HD KEEL_INLINE static Frame find(Team const& team, Values const& x, X const* row,
                                        float cols) {
    float origin = 0;
    float spread = 0;
    if constexpr (Centred) {
      auto const pivot = bit_cast<float>(load_bits(row));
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
    return of(origin,
              exponent >= 127 + 40 ? bit_cast<float>((254 - least(exponent, 253U)) << 23) : 1.0F);
  }

  template <math::Value V>
  KEEL_HD KEEL_INLINE V operator()(V x) const {
    return Centred ? settled(math::fma(x, unit, V(shift))) : x * unit;
  }

  /// The second pass, which also prefetches the row `ahead` elements into `array`.
  KEEL_DETAIL_ANY_SPACE
  template <RowTeam Team, ColumnFunction Values, Element T>
  [[nodiscard]] KEEL_HD KEEL_INLINE NormMoments measure(Team const& team, Values const& x,
                                                        float cols, float eps, T const* array,
                                                        std::int64_t ahead) const {
    auto const sums = team.template reduce<1 + Centred, 0>([&](auto at) KEEL_DETAIL_INLINED {
      at.expect(array, ahead);
      auto d = (*this)(x(at));
      return products<Centred>(d, d);
    });
    return moments(sums.lane[0], sums.lane[Centred], cols, eps);
  }

  /// From the sums of a row's squares and values in this frame.
  [[nodiscard]] KEEL_HD KEEL_INLINE NormMoments moments(float squares, float sum, float cols,
                                                        float eps) const {
    float const mean = math::div(Centred ? sum : 0.0F, cols);
    float const variance = math::fma(-mean, mean, math::div(squares, cols));
    float const floor = math::mul(math::mul(eps, unit), unit);
    float const deviation =
        math::sqrt(math::add(math::if_less(variance, 0.0F, 0.0F, variance), floor));
    return {origin, unit, mean, math::div(1.0F, deviation)};
  }
};

/// A value in its row's `Frame`, normalised.
template <bool Centred, math::Value V>
KEEL_HD KEEL_INLINE V normalised(V framed, NormMoments const& moments) {
  return (Centred ? framed - moments.mean : framed) * moments.rstd;
}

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
  static constexpr int spare_rows = Centred ? 2 : 1;

  Y* y;
  X const* x;
  W const* weight;
  W const* bias;  ///< These four may be null.
  float* means;
  float* rstds;
  NormMoments* saved;
  RowGroups groups;
  int cols;
  float eps;

  KEEL_DETAIL_ANY_SPACE
  template <RowTeam Team>
  KEEL_HD KEEL_INLINE void operator()(Team const& whole, std::int64_t group) const {
    Team team = whole.over(0, cols);
    auto const width = static_cast<float>(cols);
    auto weights = team.reread(weight, 0);
    auto biases = team.reread(Centred ? bias : nullptr, 1);
    for (std::int64_t row = group * groups.size; row < groups.end(group); ++row) {
      auto values = team.read(x + row * cols);
      auto frame = Frame<Centred>::find(team, values, x + row * cols, width);
      NormMoments moments = frame.measure(team, values, width, eps, x, (row + 1) * cols);
      team.each([&](auto at) KEEL_DETAIL_INLINED {
        at.expect(y, (row + 1) * cols);
        auto normal = normalised<Centred>(frame(values(at)), moments);
        if (Centred && bias != nullptr) {
          at.store(y + row * cols, math::fma(normal, weights(at), biases(at)));
        } else {
          at.store(y + row * cols, normal * weights(at));
        }
      });
      if (means == nullptr && rstds == nullptr && saved == nullptr) continue;
      team.once([&] {
        if (means != nullptr) {
          means[row] = math::add(frame.origin, math::div(moments.mean, frame.unit));
        }
        if (rstds != nullptr) rstds[row] = math::mul(moments.rstd, frame.unit);
        if (saved != nullptr) saved[row] = moments;
      });
    }
  }
};

template <bool Centred, Element DX, Element DY, Element X, Element W>
struct NormBackward {
  static constexpr Teams teams = Teams::by_width;
  static constexpr int spare_rows = Centred ? 3 : 2;

  DX* dx;
  float* weight_sums;  ///< A row for each group.
  float* bias_sums;    ///< The same, if `Centred`.
  DY const* dy;
  X const* x;
  W const* weight;
  NormMoments const* saved;  ///< If null, they are found again.
  RowGroups groups;
  int cols;
  float eps;
  bool add_to_dx;

  KEEL_DETAIL_ANY_SPACE
  template <RowTeam Team>
  KEEL_HD KEEL_INLINE void operator()(Team const& whole, std::int64_t group) const {
    Team team = whole.over(0, cols);
    auto const width = static_cast<float>(cols);
    auto weights = team.reread(weight, 0);
    auto dweight = team.sums(weight_sums + group * cols, 1);
    auto dbias = Centred ? team.sums(bias_sums + group * cols, 2) : dweight;
    for (std::int64_t row = group * groups.size; row < groups.end(group); ++row) {
      auto values = team.read(x + row * cols);
      auto grads = team.read(dy + row * cols);
      auto const scaled = [&](auto at) KEEL_DETAIL_INLINED { return grads(at) * weights(at); };
      NormMoments moments;
      Floats<1 + Centred> sums;  // The `products` of g, the scaled gradient.
      bool summed = false;
      if (saved != nullptr) {
        moments = saved[row];
        // Zeroed memory that no forward pass wrote would quietly give no gradient.
        if (magnitude_bits(moments.unit) == 0) moments.rstd = quiet_nan();
      } else {
        auto found = Frame<Centred>::find(team, values, x + row * cols, width);
        if constexpr (requires { requires !Team::holds; }) {
          // Each pass reads the device's memory, so one serves both.
          auto const all =
              team.template reduce<2 + 2 * Centred, 0>([&](auto at) KEEL_DETAIL_INLINED {
                auto d = found(values(at));
                return products<Centred>(d, scaled(at), d);
              });
          moments = found.moments(all.lane[1], all.lane[1 + 2 * Centred], width, eps);
          sums.lane[0] = all.lane[0];
          sums.lane[Centred] = all.lane[2 * Centred];
          summed = true;
        } else {
          moments = found.measure(team, values, width, eps, dx, (row + 2) * cols);
        }
      }
      auto frame = Frame<Centred>::of(moments.origin, moments.unit);
      if (!summed) {
        sums = team.template reduce<1 + Centred, 0>([&](auto at) KEEL_DETAIL_INLINED {
          at.expect(x, (row + 2) * cols);
          return products<Centred>(frame(values(at)), scaled(at));
        });
      }
      // dx is g less its parts along the constant row and along the normalised one.
      float const level = Centred ? math::div(sums.lane[Centred], width) : 0.0F;
      float const slope =
          math::mul(math::fma(-moments.mean, level, math::div(sums.lane[0], width)), moments.rstd);
      float const rstd = math::mul(moments.rstd, frame.unit);
      team.each([&](auto at) KEEL_DETAIL_INLINED {
        at.expect(dy, (row + 2) * cols);
        at.expect(dx, (row + 2) * cols);
        auto normal = normalised<Centred>(frame(values(at)), moments);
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
