#pragma once

#include <cstddef>
#include <cstdint>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include <keel/core/explain.hpp>
#include <keel/ops/quantize.hpp>

// Which formats a tensor fits, found by casting it to each.
namespace keel {

/// A format and its scaling.
enum class CastFormat : std::uint8_t {
  tensor_e4m3,
  tensor_e5m2,
  row_e4m3,
  block_e4m3,
  mxfp8,
  nvfp4
};

/// Such as "e4m3 by row".
constexpr char const* name_of(CastFormat format) {
  constexpr char const* names[] = {"e4m3 by tensor", "e5m2 by tensor", "e4m3 by row",
                                   "e4m3 by 128",    "MXFP8",          "NVFP4"};
  return names[static_cast<int>(format)];
}

/// What a cast and its inverse do to a tensor's finite values that are not zero.
struct FormatFit {
  CastFormat format;
  double flushed = 0;     ///< The share that become zero.
  double mean_error = 0;  ///< The mean of their relative errors, to which each counts alike.
  double norm_error = 0;  ///< The error's norm over theirs, to which the largest count most.
  bool fits = false;      ///< See `audit_formats`.
};

/// One tensor's fit to each `CastFormat`.
struct FormatAudit {
  std::string name;
  std::int64_t non_finite = 0;
  std::vector<FormatFit> formats;

  [[nodiscard]] FormatFit const& operator[](CastFormat format) const {
    return formats.at(static_cast<std::size_t>(format));
  }
};

namespace detail {

template <Element T>
FormatFit measure_fit(CastFormat format, std::vector<T> const& exact,
                      std::vector<float> const& restored) {
  double count = 0;
  double flushed = 0;
  double errors = 0;
  double squares = 0;
  double squared_errors = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    // No cast changes a sign. One of NVFP4's blocks may be lost to a neighbour that is not finite.
    std::uint32_t const before = opaque(load_bits(&exact[i])) & magnitude_mask;
    std::uint32_t const after = magnitude_bits(restored[i]);
    if (before == 0 || before >= infinity_bits) continue;
    double const size = magnitude_value(before);
    double const error = after < infinity_bits ? magnitude_value(after) - size : size;
    count += 1;
    flushed += after == 0 ? 1 : 0;
    errors += greatest(error, -error) / size;
    squares += size * size;
    squared_errors += error * error;
  }
  if (count == 0) return {format};
  return {format, flushed / count, errors / count, math::sqrt(squared_errors / squares)};
}

inline std::string percent(double share) { return brief(100 * share) + "%"; }

}  // namespace detail

/// Casts a tensor to each format and back, with current scales and rounding to nearest.
///
/// It fits a format if it is finite, and both of its errors times `margin` are within the most that
/// rounding alone costs any value: 1/16 for `e4m3`, 1/8 for `e5m2` and 1/4 for fp4. A misfit is
/// therefore a matter of range. Whether a model bears the rounding, only training shows.
///
/// It waits, and needs about five bytes an element on the back end and eight on the host.
/// @throws std::invalid_argument for a bad array, or if `margin` is below 1 or not finite.
template <detail::CastBackend B, Element T>
FormatAudit audit_formats(B backend, std::string name, T const* data, MatrixShape shape,
                          double margin = 1) {
  using namespace detail;
  check_setting("the audit's margin", margin, margin >= 1, "at least 1");
  CastCall call(backend, "audit_formats", shape);
  call.check().reads(concat("'", name, "'"), 0, data, call.count());
  Device<B> const& device = call.device();
  Results<B, float> const restored(device, call.count());
  Results<B, e4m3> const codes(device, call.count());
  // Whichever scaling has the most bytes of scales, this is enough.
  Results<B, float> const scales(device,
                                 block_scale_count(shape) + ceil_div(nvfp4_scale_count(shape), 4));
  Results<B, TensorScale> const tensor(device);
  auto const exact = fetch(device, reinterpret_cast<Native<T> const*>(data), call.count());

  FormatAudit audit{std::move(name), 0, {}};
  for (auto const& value : exact)
    audit.non_finite += (opaque(load_bits(&value)) & magnitude_mask) >= infinity_bits ? 1 : 0;
  auto const measure = [&](CastFormat format, Quantized auto view) {
    quantize(backend, view, data, shape);
    dequantize(backend, restored.get(), view, shape);
    FormatFit fit = measure_fit(format, exact, fetch(device, restored.get(), call.count()));
    double const rounding =
        power_of_two(-1 - decltype(cast_view(view))::scaling::Format::fraction_bits);
    fit.fits =
        audit.non_finite == 0 && margin * greatest(fit.mean_error, fit.norm_error) <= rounding;
    audit.formats.push_back(fit);
  };
  using enum CastFormat;
  measure(tensor_e4m3, TensorFp8{codes.get(), tensor.get()});
  measure(tensor_e5m2, TensorFp8{reinterpret_cast<e5m2*>(codes.get()), tensor.get()});
  measure(row_e4m3, RowFp8{codes.get(), scales.get()});
  measure(block_e4m3, BlockFp8{codes.get(), scales.get()});
  measure(mxfp8, Mxfp8{codes.get(), reinterpret_cast<e8m0*>(scales.get())});
  measure(nvfp4, Nvfp4{reinterpret_cast<e2m1x2*>(codes.get()),
                       reinterpret_cast<e4m3*>(scales.get()), tensor.get()});
  return audit;
}

/// One line that names the tensor, the formats that it fits, and what it loses in the others.
inline std::string to_string(FormatAudit const& audit) {
  using detail::concat, detail::percent;
  if (audit.non_finite > 0)
    return concat("'", audit.name, "' holds ", audit.non_finite, " non-finite value(s)");
  std::string fits;
  std::string misfits;
  for (FormatFit const& fit : audit.formats) {
    if (fit.fits) {
      fits += concat(fits.empty() ? "" : ", ", name_of(fit.format));
    } else {
      misfits += concat("; ", name_of(fit.format), " flushes ", percent(fit.flushed),
                        " of it, with an error of ",
                        percent(detail::greatest(fit.mean_error, fit.norm_error)));
    }
  }
  return concat("'", audit.name, "' fits ", fits.empty() ? "no format" : fits, misfits);
}

/// Writes `to_string(audit)`.
inline std::ostream& operator<<(std::ostream& out, FormatAudit const& audit) {
  return out << to_string(audit);
}

}  // namespace keel
