#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#include <cuda_fp4.h>
#pragma GCC diagnostic pop
#include <cuda_fp8.h>
#include <nvtx3/nvToolsExt.h>

#include <string>

#include "support/casts.hpp"
#include "support/graph.cuh"

namespace test {
namespace {

/// For each fp16 and bf16 value, whether keel's types differ from CUDA's, there and back.
__global__ void compare_small_floats(unsigned* wrong) {
  unsigned const index = blockIdx.x * blockDim.x + threadIdx.x;
  auto const bits = static_cast<std::uint16_t>(index);
  float const x =
      index >> 16 == 0 ? float{half::from_bits(bits)} : float{bfloat16::from_bits(bits)};
  auto const same = [](auto ours, auto theirs) {
    auto const a = static_cast<float>(ours);
    auto const b = static_cast<float>(theirs);
    return (ours.bits == theirs.__x && a == b) || (a != a && b != b);
  };
  auto const power = [&](cudaRoundMode mode) {
    __nv_fp8_e8m0 theirs;
    theirs.__x = __nv_cvt_float_to_e8m0(x, __NV_NOSAT, mode);
    return theirs;
  };
  bool const agree =
      same(e4m3::saturating(x), __nv_fp8_e4m3(x)) && same(e5m2::saturating(x), __nv_fp8_e5m2(x)) &&
      same(e2m1(x), __nv_fp4_e2m1(x)) && same(e8m0::round_up(x), power(cudaRoundPosInf)) &&
      same(e8m0::round_down(x), power(cudaRoundZero));
  if (!agree) atomicAdd(wrong, 1);
}

/// Opens a range "name copies" around each call, for check_cast_counts.py.
template <class Kind>
void enqueue_in_ranges(std::string const& name) {
  CastSetting const s{{256, 512}, ScaleLayout::cublaslt};
  Array const x(random_values<typename Kind::Source>(256 * 512, 1));
  typename Kind::Arrays const first(s.shape, s);
  typename Kind::Arrays const second(s.shape.transposed(), s);
  ByteArray const tensor(sizeof(TensorScale));
  ByteArray const counts(sizeof(CastCounts), 0, 0);
  tensor.write(TensorScale{1, 1});
  auto const to = first.view(tensor.as<TensorScale>(), s);
  auto const turned = second.view(tensor.as<TensorScale>(), s);
  nvtxRangePushA((name + " 1").c_str());
  keel::quantize(backend(), to, x.data(), s.shape, {counts.as<CastCounts>()});
  nvtxRangePop();
  nvtxRangePushA((name + " 2").c_str());
  keel::quantize(backend(), to, turned, x.data(), s.shape, {counts.as<CastCounts>()});
  nvtxRangePop();
  nvtxRangePushA((name + " inverse").c_str());
  keel::dequantize(backend(), x.data(), to, s.shape);
  nvtxRangePop();
  CHECK(counts.read<CastCounts>().elements == (Kind::one_scale ? 2U : 3U) * 256 * 512);
}

}  // namespace

TEST_CASE("small floats agree with CUDA's types on the device") {
  ByteArray const wrong(sizeof(unsigned), 0, 0);
  compare_small_floats<<<512, 256, 0, backend().stream>>>(wrong.as<unsigned>());
  CHECK(wrong.read<unsigned>() == 0);
}

TEST_CASE("casts take pointers to CUDA's types") {
  CastSetting const s{{3, 64}};
  auto const x = spread_values<float>(s.shape, 1);
  Array const from(x);
  Array const back(x);
  NvCast::Arrays const nv(s.shape, s);
  ByteArray const tensor(sizeof(TensorScale));
  keel::quantize(backend(),
                 keel::Nvfp4{nv.codes.as<__nv_fp4x2_e2m1>(), nv.scales.as<__nv_fp8_e4m3>(),
                             tensor.as<TensorScale>()},
                 from.data(), s.shape);
  CHECK(nv.codes.get() == NvCast::model(x, s).codes);
  // CUDA's type finds the pair where keel put it.
  auto const pair = static_cast<float2>(nv.codes.read<__nv_fp4x2_e2m1>());
  auto const own = nv.codes.read<keel::e2m1x2>();
  CHECK((pair.x == float(own.first()) && pair.y == float(own.second()) && pair.x != pair.y));

  MxCast::Arrays const mx(s.shape, s);
  keel::quantize(backend(),
                 keel::Mxfp8{mx.codes.as<__nv_fp8_e4m3>(), mx.scales.as<__nv_fp8_e8m0>()},
                 from.data(), s.shape);
  keel::dequantize(
      backend(), back.data(),
      keel::Mxfp8{mx.codes.as<__nv_fp8_e4m3 const>(), mx.scales.as<__nv_fp8_e8m0 const>()},
      s.shape);
  CHECK(same_values(back.get(), MxCast::model(x, s).restored));
}

TEST_CASE("casts only enqueue") {
  enqueue_in_ranges<CurrentCast>("current");
  enqueue_in_ranges<DelayedCast>("delayed");
  enqueue_in_ranges<RowCast>("rows");
  enqueue_in_ranges<BlockCast>("blocks");
  enqueue_in_ranges<MxCast>("mxfp8");
  enqueue_in_ranges<NvCast>("nvfp4");
}

TEST_CASE("a graph of casts chooses its scales when it is replayed") {
  CastSetting const s{{5, 40}, ScaleLayout::cublaslt};
  Array const x(std::vector<bfloat16>(200));
  CurrentCast::Arrays const current(s.shape, s);
  RowCast::Arrays const rows(s.shape, s);
  RowCast::Arrays const cols(s.shape.transposed(), s);
  ByteArray const codes(200);
  ByteArray const tensor(sizeof(TensorScale));
  keel::AmaxHistory<__nv_fp8_e4m3, Backend> history(backend(), {.length = 1});

  Graph const graph(backend().stream, [&] {
    keel::quantize(backend(), current.view(tensor.as<TensorScale>(), s), x.data(), s.shape);
    keel::quantize(backend(), rows.view(nullptr, s), cols.view(nullptr, s), x.data(), s.shape);
    keel::quantize(backend(), keel::DelayedFp8{codes.as<e4m3>(), history.scale()}, x.data(),
                   s.shape);
    history.advance();
  });

  for (double const size : {1000.0, 0.01}) {
    auto const values = random_values<bfloat16>(200, 1, size);
    x.set(values);
    // The second replay's delayed scale is the first's current one.
    for (int i = 0; i < 2; ++i) graph.replay();
    CHECK(current.codes.get() == CurrentCast::model(values, s).codes);
    CHECK(codes.get() == current.codes.get());
    CHECK(rows.scales.get() == RowCast::model(values, s).scales);
  }
}

TEST_CASE("casts refuse counts in host memory") {
  Array const x(std::vector<float>(32));
  MxCast::Arrays const to({1, 32}, {});
  CastCounts counts{};
  check_refused(
      [&] { keel::quantize(backend(), to.view(nullptr, {}), x.data(), {1, 32}, {&counts}); },
      {"quantize's counts", "host memory"});
}

}  // namespace test
