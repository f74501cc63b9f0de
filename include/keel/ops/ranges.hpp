#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <ostream>
#include <span>
#include <string>
#include <vector>

#include <keel/core/explain.hpp>

// What can be learnt from the ranges that probes have recorded.
namespace keel {

/// What one probe has seen. Magnitudes cover its finite values, with no loss scale.
struct ProbeRange {
  std::string name;
  bool gradient = false;  ///< Whether it came from `record_gradient`.
  double max_abs = 0;
  double rms = 0;             ///< The root mean square.
  std::int64_t elements = 0;  ///< Over all calls since the last `reset`.
  std::int64_t non_finite = 0;
};

/// A tensor that will not fit fp16.
struct Misfit {
  /// Why it does not fit: see `audit_fp16`.
  enum class Kind : std::uint8_t { too_large, too_small, non_finite };

  ProbeRange range;
  Kind kind;
};

/// The tensors of an fp32 or bf16 run that will not fit fp16, in program order.
///
/// A tensor is too large if `margin` times its peak is past 65504, and too small if its root mean
/// square is below fp16's normal range. Gradients are judged under the highest loss scale at which
/// the largest of them fits.
/// @throws std::invalid_argument if `margin` is below 1 or not finite.
inline std::vector<Misfit> audit_fp16(std::span<ProbeRange const> ranges, double margin = 2) {
  constexpr double largest = 65504;
  constexpr double smallest = 0x1p-14;
  detail::check_setting("the audit's margin", margin, margin >= 1, "at least 1");
  double peak_gradient = 0;
  for (ProbeRange const& range : ranges)
    if (range.gradient) peak_gradient = (std::max)(peak_gradient, range.max_abs);

  std::vector<Misfit> misfits;
  for (ProbeRange const& range : ranges) {
    if (range.non_finite > 0) {
      misfits.push_back({range, Misfit::Kind::non_finite});
    } else if (!range.gradient && range.max_abs * margin > largest) {
      misfits.push_back({range, Misfit::Kind::too_large});
    } else if (range.rms > 0 &&
               range.rms * (range.gradient ? largest / (margin * peak_gradient) : 1) < smallest) {
      misfits.push_back({range, Misfit::Kind::too_small});
    }
  }
  return misfits;
}

/// One line that names the tensor and its fault.
inline std::string to_string(Misfit const& misfit) {
  using detail::brief, detail::concat;
  ProbeRange const& range = misfit.range;
  if (misfit.kind == Misfit::Kind::non_finite)
    return concat("'", range.name, "' has held ", range.non_finite, " non-finite value(s)");
  if (misfit.kind == Misfit::Kind::too_large)
    return concat("'", range.name, "' reaches ", brief(range.max_abs), ", and fp16 ends at 65504");
  return concat("'", range.name, "' is typically ", brief(range.rms), ", which underflows fp16",
                range.gradient ? " at any scale that the other gradients allow" : "");
}

/// Writes `to_string(misfit)`.
inline std::ostream& operator<<(std::ostream& out, Misfit const& misfit) {
  return out << to_string(misfit);
}

/// The name of the first probe, in the order of `ours`, on which two runs of one model differ by
/// more than a share `tolerance`: the same batch on two back ends, say.
/// @returns nothing if all agree. A probe that only one run has counts as a difference.
/// @throws std::invalid_argument if `tolerance` is negative or not finite.
inline std::optional<std::string> first_difference(std::span<ProbeRange const> ours,
                                                   std::span<ProbeRange const> theirs,
                                                   double tolerance = 1e-2) {
  detail::check_setting("the tolerance", tolerance, tolerance >= 0, "at least 0");
  auto const near = [&](double a, double b) {
    return (std::max)(a - b, b - a) <= tolerance * (std::max)(a, b);
  };
  auto const find = [](std::span<ProbeRange const> list, std::string const& name) {
    return std::ranges::find(list, name, &ProbeRange::name);
  };
  for (ProbeRange const& a : ours) {
    auto const b = find(theirs, a.name);
    if (b == theirs.end() || a.elements != b->elements || a.non_finite != b->non_finite ||
        !near(a.max_abs, b->max_abs) || !near(a.rms, b->rms))
      return a.name;
  }
  for (ProbeRange const& b : theirs)
    if (find(ours, b.name) == ours.end()) return b.name;
  return std::nullopt;
}

}  // namespace keel
