#pragma once

#include <cstdint>

#include <keel/math/detail/layers/exp_log.hpp>

namespace keel::detail {

template <Element Y, Element X>
struct LogSoftmax {
  static constexpr Teams teams = Teams::by_width;

  Y* y;
  X const* x;
  int classes;
  int stride;

  KEEL_DETAIL_ANY_SPACE
  template <RowTeam Team>
  KEEL_HD KEEL_INLINE void operator()(Team const& whole, std::int64_t row) const {
    Team team = whole.over(0, classes);
    auto logits = team.read(x + row * stride);
    float const top =
        team.template reduce<0, 1>([&](auto at) KEEL_DETAIL_INLINED { return terms(logits(at)); })
            .lane[0];
    auto const weights = [&](auto at)
                             KEEL_DETAIL_INLINED { return terms(exponential(logits(at) - top)); };
    float const log_total = logarithm(team.template reduce<1, 0>(weights).lane[0]);
    // Two subtractions, because a large `top` would swallow `log_total`.
    team.write(y + row * stride, stride, minus_infinity(),
               [&](auto at) KEEL_DETAIL_INLINED { return settled(logits(at) - top) - log_total; });
  }
};

template <Element DX, Element DY, Element Y>
struct LogSoftmaxBackward {
  static constexpr Teams teams = Teams::by_width;

  DX* dx;
  DY const* dy;
  Y const* y;
  int classes;
  int stride;

  KEEL_DETAIL_ANY_SPACE
  template <RowTeam Team>
  KEEL_HD KEEL_INLINE void operator()(Team const& whole, std::int64_t row) const {
    Team team = whole.over(0, classes);
    auto grads = team.read(dy + row * stride);
    auto logs = team.read(y + row * stride);
    float const total =
        team.template reduce<1, 0>([&](auto at) KEEL_DETAIL_INLINED { return terms(grads(at)); })
            .lane[0];
    team.write(dx + row * stride, stride, 0.0F, [&](auto at) KEEL_DETAIL_INLINED {
      return math::fma(exponential(logs(at)), -total, grads(at));
    });
  }
};

}  // namespace keel::detail
