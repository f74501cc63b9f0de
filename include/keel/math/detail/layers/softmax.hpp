#pragma once

#include <cstdint>

#include <keel/math/detail/layers/exp_log.hpp>
#include <keel/math/detail/layers/key_mask.hpp>

namespace keel::detail {

/// A row in which `excluded` replaces whatever lies where a flag is clear.
template <ColumnFunction Values, ColumnFunction Flags>
struct Flagged {
  Values values;
  Flags flags;
  bool has_flags;
  float excluded;

  template <Place P>
  KEEL_HD KEEL_INLINE typename P::Value operator()(P at) const {
    auto x = values(at);
    if (has_flags) x = math::if_less(flags(at), 0.5F, excluded, x);
    return x;
  }
};

KEEL_DETAIL_ANY_SPACE
template <RowTeam Team, Element T>
KEEL_HD KEEL_INLINE auto read_kept(Team const& team, T const* row, KeptKeys kept, float excluded) {
  return Flagged<decltype(team.read(row)), decltype(team.read(kept.flags))>{
      team.read(row), team.read(kept.flags), kept.flags != nullptr, excluded};
}

template <Element Y, Element X>
struct MaskedSoftmax {
  static constexpr Teams teams = Teams::by_width;

  Y* y;
  X const* x;
  KeyMask mask;
  float scale;

  KEEL_DETAIL_ANY_SPACE
  template <RowTeam Team>
  KEEL_HD KEEL_INLINE void operator()(Team const& whole, std::int64_t row) const {
    KeptKeys kept = mask.of_row(row);
    Team team = whole.over(kept.begin, kept.end);
    auto scores = read_kept(team, x + row * mask.keys, kept, minus_infinity());
    float const top =
        team.template reduce<0, 1>([&](auto at) KEEL_DETAIL_INLINED { return terms(scores(at)); })
            .lane[0];
    auto weights = team.keep([&](auto at) KEEL_DETAIL_INLINED {
      at.expect(y, row * mask.keys);
      at.expect(x, (row + 1) * mask.keys);
      return exponential((scores(at) - top) * scale);
    });
    float const total =
        team.template reduce<1, 0>([&](auto at) KEEL_DETAIL_INLINED { return terms(weights(at)); })
            .lane[0];
    float const share = math::div(1.0F, total);
    team.write(y + row * mask.keys, mask.keys, kept.valid ? 0.0F : quiet_nan(),
               [&](auto at) KEEL_DETAIL_INLINED {
                 // A weight of 0 stays 0 when the total is 0 or NaN.
                 auto weight = weights(at);
                 return math::if_less(weight, 0x1p-126F, 0.0F, weight * share);
               });
  }
};

template <Element DX, Element DY, Element Y>
struct MaskedSoftmaxBackward {
  static constexpr Teams teams = Teams::by_width;

  DX* dx;
  DY const* dy;
  Y const* y;
  KeyMask mask;
  float scale;

  KEEL_DETAIL_ANY_SPACE
  template <RowTeam Team>
  KEEL_HD KEEL_INLINE void operator()(Team const& whole, std::int64_t row) const {
    KeptKeys kept = mask.of_row(row);
    Team team = whole.over(kept.begin, kept.end);
    // No probability is negative, so -1 can mark the excluded ones.
    auto weights = read_kept(team, y + row * mask.keys, kept, -1.0F);
    auto grads = team.read(dy + row * mask.keys);
    team.given(weights.has_flags, [&](bool has_flags) KEEL_DETAIL_INLINED {
      weights.has_flags = has_flags;
      auto const if_kept = [&](auto weight, auto x) KEEL_DETAIL_INLINED {
        return has_flags ? math::if_less(weight, 0.0F, 0.0F, x) : x;
      };
      auto const products = [&](auto at) KEEL_DETAIL_INLINED {
        if (!team.streams) at.expect(dx, (row + 1) * mask.keys);
        auto weight = weights(at);
        return terms(if_kept(weight, weight * grads(at)));
      };
      float const mean = team.template reduce<1, 0>(products).lane[0];
      team.write(dx + row * mask.keys, mask.keys, kept.valid ? 0.0F : quiet_nan(),
                 [&](auto at) KEEL_DETAIL_INLINED {
                   at.expect(y, (row + 2) * mask.keys);
                   at.expect(dy, (row + 2) * mask.keys);
                   auto weight = weights(at);
                   return if_kept(weight, weight * (grads(at) - mean) * scale);
                 });
    });
  }
};

}  // namespace keel::detail
