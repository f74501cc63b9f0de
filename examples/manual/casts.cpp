// The code that docs/casts.md shows. Its functions are inline, so it is checked but makes no code.

#include <cstddef>
#include <cstdint>
#include <iostream>
#include <vector>

#include <keel/quantize.hpp>

namespace manual::casts {

using keel::bfloat16;
using keel::e4m3;
using keel::e8m0;

extern keel::Cpu const backend;
extern keel::MatrixShape const shape;

void multiply(e4m3 const* codes, float const* inverse);

inline void there_and_back(bfloat16 const* x, float* restored) {
  // [mxfp8]
  std::vector<e4m3> codes(static_cast<std::size_t>(shape.rows * shape.cols));
  std::vector<e8m0> scales(static_cast<std::size_t>(keel::mxfp8_scale_count(shape)));
  keel::Mxfp8 const matrix{codes.data(), scales.data()};

  keel::CastCounts counts{};
  keel::quantize(backend, matrix, x, shape, {.counts = &counts});
  keel::dequantize(backend, restored, matrix, shape);
  std::cout << counts.flushed << " of " << counts.elements << " became zero\n";
  // [end]
}

inline void both_ways(bfloat16 const* x, e4m3* codes, e8m0* scales, e4m3* codes_t, e8m0* scales_t) {
  // [transposed]
  constexpr auto layout = keel::ScaleLayout::cublaslt;
  keel::quantize(backend, keel::Mxfp8{codes, scales, layout},
                 keel::Mxfp8{codes_t, scales_t, layout}, x, shape);
  // [end]
}

inline void delayed(bfloat16 const* x, e4m3* codes, std::int64_t steps) {
  // [delayed]
  keel::AmaxHistory<e4m3, keel::Cpu> history(backend, {.length = 16});
  for (std::int64_t step = 0; step < steps; ++step) {
    keel::quantize(backend, keel::DelayedFp8{codes, history.scale()}, x, shape);
    multiply(codes, &history.scale().scale->inverse);
    history.advance();
  }
  // [end]
}

inline void audit(bfloat16 const* gradient) {
  // [audit]
  keel::FormatAudit const audit = keel::audit_formats(backend, "mlp.out.grad", gradient, shape);
  if (!audit[keel::CastFormat::tensor_e4m3].fits) std::cout << audit << '\n';
  // [end]
}

}  // namespace manual::casts
