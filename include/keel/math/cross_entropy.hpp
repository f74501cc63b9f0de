#pragma once

#include <cstdint>

#include <keel/math/detail/layers/exp_log.hpp>

namespace keel {

/// What `cross_entropy` found.
struct CrossEntropyResult {
  float loss = 0;                     ///< Never scaled. 0 with no tokens, NaN with a bad target.
  std::int64_t tokens = 0;            ///< Rows whose target is not `ignore_index`.
  std::int64_t bad_targets = 0;       ///< Those of them whose target is not a class.
  std::int64_t first_bad_row = -1;    ///< The first row with such a target, or -1.
  std::int64_t first_bad_target = 0;  ///< That row's target.
};

namespace detail {

/// 32-bit or 64-bit class numbers. One is read for each row, so the width is no template argument.
struct Targets {
  void const* data;
  bool wide;
  std::int64_t ignored;
  int classes;

  KEEL_HD KEEL_INLINE std::int64_t operator[](std::int64_t row) const {
    return wide ? word<std::int64_t>(row) : word<std::int32_t>(row);
  }

  [[nodiscard]] KEEL_HD KEEL_INLINE bool is_bad(std::int64_t target) const {
    return target != ignored && (target < 0 || target >= classes);
  }

 private:
  template <std::signed_integral Word>
  [[nodiscard]] KEEL_HD KEEL_INLINE Word word(std::int64_t row) const {
#if defined(__CUDA_ARCH__)
    return static_cast<Word const*>(data)[row];
#else
    Word value;  // The user's type may be `long long` where ours is `long`.
    std::memcpy(&value, static_cast<Word const*>(data) + row, sizeof value);
    return value;
#endif
  }
};

/// Runs first, because the gradient of a mean needs the count.
struct CountTargets {
  static constexpr Teams teams = Teams::blocks;

  CrossEntropyResult* result;
  Targets targets;
  int rows;

  KEEL_DETAIL_ANY_SPACE
  template <RowTeam Team>
  KEEL_HD KEEL_INLINE void operator()(Team const& whole, std::int64_t /*item*/) const {
    Team team = whole.over(0, rows);
    constexpr std::int64_t one_bad = std::int64_t{1} << 32;
    std::int64_t const counts = team.count([&](int row) {
      std::int64_t const target = targets[row];
      return (target != targets.ignored ? 1 : 0) + (targets.is_bad(target) ? one_bad : 0);
    });
    team.once([&] { *result = {.tokens = counts % one_bad, .bad_targets = counts / one_bad}; });
    if (counts < one_bad) return;
    team.number([&](int row) { return targets.is_bad(targets[row]); },
                [&](int row, int rank) {
                  if (rank != 0) return;
                  result->first_bad_row = row;
                  result->first_bad_target = targets[row];
                });
  }
};

/// What multiplies a row's gradient.
struct GradientFactor {
  float loss_scale;
  float const* loss_scale_address;  ///< Takes the place of `loss_scale`, if given.
  float const* row_scales;          ///< May be null.
  std::int64_t const* tokens;       ///< Null for a sum.

  [[nodiscard]] KEEL_HD KEEL_INLINE float of_row(std::int64_t row) const {
    float factor = loss_scale_address != nullptr ? *loss_scale_address : loss_scale;
    if (tokens != nullptr) factor = math::div(factor, static_cast<float>(*tokens));
    return row_scales != nullptr ? math::mul(factor, row_scales[row]) : factor;
  }
};

/// A row's penalty of `coefficient` * (log Z)^2, where Z is the sum of its exponentials.
struct ZLoss {
  float coefficient;
  float* penalties;  ///< May be null.

  KEEL_HD KEEL_INLINE void record(std::int64_t row, float penalty) const {
    if (penalties != nullptr) penalties[row] = penalty;
  }
};

template <Element DX, Element X>
struct CrossEntropy {
  static constexpr Teams teams = Teams::by_width;

  float* losses;
  DX* dx;  ///< May be null, or `x` itself.
  X const* x;
  Targets targets;
  int stride;
  float smoothing;
  GradientFactor factor;
  ZLoss z_loss;

  KEEL_DETAIL_ANY_SPACE
  template <RowTeam Team>
  KEEL_HD KEEL_INLINE void operator()(Team const& whole, std::int64_t row) const {
    std::int64_t const target = targets[row];
    if (target == targets.ignored || targets.is_bad(target)) {
      if (dx != nullptr) whole.over(0, 0).write(dx + row * stride, stride, 0.0F, Constant{0});
      whole.once([&] {
        float const loss = target == targets.ignored ? 0.0F : quiet_nan();
        losses[row] = loss;
        z_loss.record(row, loss);
      });
      return;
    }
    Team team = whole.over(0, targets.classes);
    auto const chosen = bit_cast<float>(load_bits(x + row * stride + target));
    auto logits = team.read(x + row * stride);
    float const per_class = math::div(1.0F, static_cast<float>(targets.classes));

    float top = 0;
    float mean_lead = 0;  // Of all logits over the target's, so that an offset costs no digits.
    if (smoothing > 0) {
      float const pivot = math::is_finite(chosen) ? chosen : 0.0F;
      auto const found = team.template reduce<1, 1>([&](auto at) KEEL_DETAIL_INLINED {
        auto logit = logits(at);
        return terms((logit - pivot) * per_class, logit);
      });
      mean_lead = found.lane[0];
      top = found.lane[1];
    } else {
      top =
          team.template reduce<0, 1>([&](auto at) KEEL_DETAIL_INLINED { return terms(logits(at)); })
              .lane[0];
    }
    auto weights =
        team.keep([&](auto at) KEEL_DETAIL_INLINED { return exponential(logits(at) - top); });
    float const total =
        team.template reduce<1, 0>([&](auto at) KEEL_DETAIL_INLINED { return terms(weights(at)); })
            .lane[0];

    float const scale = dx != nullptr ? factor.of_row(row) : 0.0F;
    float share = math::div(1.0F, total);
    float penalty = 0;
    if (z_loss.coefficient > 0) {
      // Its gradient is a multiple of the softmax, so the pass below needs nothing more.
      float const log_z = math::add(top, logarithm(total));
      float const half_slope = math::mul(z_loss.coefficient, log_z);
      penalty = math::mul(half_slope, log_z);
      share = math::fma(math::add(half_slope, half_slope), share, share);
    }
    float const floor = math::mul(smoothing, per_class);
    if (dx != nullptr) {
      team.write(dx + row * stride, stride, 0.0F, [&](auto at) KEEL_DETAIL_INLINED {
        return (weights(at) * share - floor) * scale;
      });
    }
    team.once([&] {
      float const gap = settled(Lanes<Scalar>(chosen) - top).floats.lane[0];
      float const loss = math::add(math::fma(-smoothing, mean_lead, -gap), logarithm(total));
      losses[row] = z_loss.coefficient > 0 ? math::add(loss, penalty) : loss;
      z_loss.record(row, penalty);
      if (dx == nullptr) return;
      float const wanted = math::add(math::sub(1.0F, smoothing), floor);
      store_element(dx + row * stride + target,
                    math::mul(math::fma(exponential(gap), share, -wanted), scale));
    });
  }
};

struct SumLosses {
  static constexpr Teams teams = Teams::blocks;

  CrossEntropyResult* result;
  float const* losses;
  int rows;
  bool mean;

  KEEL_DETAIL_ANY_SPACE
  template <RowTeam Team>
  KEEL_HD KEEL_INLINE void operator()(Team const& whole, std::int64_t /*item*/) const {
    Team team = whole.over(0, rows);
    auto const each = [&](auto at) KEEL_DETAIL_INLINED { return terms(at.load(losses)); };
    float const total = team.template reduce<1, 0>(each).lane[0];
    team.once([&] {
      bool const divide = mean && result->tokens > 0;
      result->loss = divide ? math::div(total, static_cast<float>(result->tokens)) : total;
    });
  }
};

}  // namespace detail
}  // namespace keel
