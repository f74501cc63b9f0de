// The casts to e4m3 and fp4 by name, for casts.py. Each counts, which torchao's do not.

#include <cstdint>
#include <string_view>

#include <keel/quantize.hpp>

namespace {

struct CastCall {
  char const* name;
  std::int64_t threads;
  std::int64_t element_bytes;
  keel::MatrixShape shape;
  void const* values;
  void* codes;
  void* scales;
  keel::TensorScale* tensor;
};

template <keel::Element T>
void run(CastCall const& call) {
  using keel::e4m3;
  keel::Cpu const cpu{.threads = static_cast<int>(call.threads)};
  keel::CastCounts counts{};
  auto const with = [&](keel::Quantized auto view) {
    quantize(cpu, view, static_cast<T const*>(call.values), call.shape, {&counts});
  };
  auto* const codes = static_cast<e4m3*>(call.codes);
  std::string_view const name = call.name;
  if (name == "delayed")
    with(keel::DelayedFp8{codes, keel::DelayedScale<e4m3>{call.tensor, nullptr}});
  if (name == "current") with(keel::TensorFp8{codes, call.tensor});
  if (name == "rows") with(keel::RowFp8{codes, static_cast<float*>(call.scales)});
  if (name == "blocks") with(keel::BlockFp8{codes, static_cast<float*>(call.scales)});
  if (name == "mxfp8") with(keel::Mxfp8{codes, static_cast<keel::e8m0*>(call.scales)});
  if (name == "nvfp4") {
    with(keel::Nvfp4{static_cast<keel::e2m1x2*>(call.codes), static_cast<e4m3*>(call.scales),
                     call.tensor});
  }
}

}  // namespace

extern "C" void keel_cast(void const* arguments) {
  auto const& call = *static_cast<CastCall const*>(arguments);
  call.element_bytes == 4 ? run<float>(call) : run<keel::bfloat16>(call);
}
