// The code that docs/fp8.md shows. Its functions are inline, so it is checked but makes no code.

#include <iostream>

#include <keel/keel.hpp>
#include <keel/quantize.hpp>

namespace manual {

using keel::bfloat16;
using keel::e4m3;
using keel::e5m2;

/// The user's own fp8 product, which multiplies each operand by its `inverse`.
void multiply(bfloat16* y, e4m3 const* x, float const* x_inverse, e4m3 const* w,
              float const* w_inverse);

inline void train_in_fp8(keel::Cpu backend, bfloat16* w, bfloat16* dw, bfloat16 const* x,
                         e4m3* x_codes, bfloat16* y, float const& loss) {
  // [declare]
  keel::Parameters<bfloat16> params;
  params.add("up.weight", w, dw, {3072, 768}, {.fp8 = keel::Fp8Copy::per_tensor});
  auto const input = params.declare_scale<e4m3>("up.input");
  auto const gradient = params.declare_scale<e5m2>("up.output_grad");
  keel::Optimizer opt{backend, params, keel::AdamW{}, keel::Fp8{}};
  // [end]
  static_cast<void>(gradient);

  // [step]
  keel::Fp8Weights const weights = opt.fp8_weights("up.weight");
  keel::DelayedScale<e4m3> const delayed = opt.fp8_scale(input);

  keel::quantize(backend, keel::DelayedFp8{x_codes, delayed}, x, {1024, 768});
  multiply(y, x_codes, &delayed.scale->inverse, weights.codes, &weights.scale->inverse);
  // The rest of both passes goes here.
  keel::StepReport const report = opt.step(loss);
  if (report.cause != keel::Cause::none) std::cerr << keel::explain(report) << '\n';
  // [end]
}

}  // namespace manual
