#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include <keel/core/quantized.hpp>
#include <keel/ops/amax_history.hpp>

namespace keel::python {

enum class CodeKind : std::uint8_t { e4m3, e5m2, e2m1 };
enum class ScalingKind : std::uint8_t { tensor, delayed, row, block, mxfp8, nvfp4 };

/// How a matrix is quantized.
struct Recipe {
  CodeKind code;
  ScalingKind scaling;
  ScaleLayout layout;
  MxRounding rounding;
};

/// The addresses of a quantized matrix, with 0 for what its scaling lacks.
struct Coded {
  std::uintptr_t codes;
  std::uintptr_t scales;
  std::uintptr_t tensor_scale;
  std::uintptr_t history_counts;
};

/// A dense matrix of fp32 or bf16. The Python layer widens fp16, which saves a third of the build.
struct Values {
  std::uintptr_t address;
  DType dtype;
  std::int64_t rows;
  std::int64_t cols;
};

/// A back end's casts, with its type erased. `place` is as for `Kernels::run_on`; it comes with
/// each call, so that threads can share one object.
class Casts {
 public:
  Casts() = default;
  Casts(Casts const&) = delete;
  Casts& operator=(Casts const&) = delete;
  virtual ~Casts() = default;

  /// `counts` is the address of a `CastCounts`, or 0.
  virtual void quantize(std::uintptr_t place, Recipe recipe, Coded to,
                        std::optional<Coded> transposed, Values from, std::uintptr_t counts,
                        std::optional<std::uint64_t> seed) const = 0;
  /// To fp32 only.
  virtual void dequantize(std::uintptr_t place, Recipe recipe, Values to, Coded from) const = 0;
  virtual void advance(std::uintptr_t place, detail::AdvanceHistory const& task) const = 0;
};

std::unique_ptr<Casts> cpu_casts();

}  // namespace keel::python
