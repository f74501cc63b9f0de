#include <numeric>

#include "support/casts.hpp"
#include "support/reference.hpp"

namespace test {

#define EVERY_CAST CurrentCast, DelayedCast, RowCast, BlockCast, MxCast, NvCast

TEMPLATE_TEST_CASE("quantize takes any shape, alignment, layout and rounding", "", EVERY_CAST) {
  // Around blocks, runs, tiles and patches. The last has two threads' worth.
  std::vector<MatrixShape> shapes{{0, 0},     {0, 5},    {5, 0},    {1, 1},   {3, 15},
                                  {2, 33},    {37, 1},   {16, 128}, {32, 48}, {2, 1153},
                                  {131, 130}, {260, 17}, {17, 260}};
  if (std::same_as<Backend, keel::Cpu>) shapes.push_back({272, 288});
  unsigned seed = 0;
  for (MatrixShape const shape : shapes) {
    auto const x = spread_values<typename TestType::Source>(shape, ++seed);
    for (unsigned const choice : {seed, ~seed}) {
      CastSetting s{shape, static_cast<ScaleLayout>(choice & 1U), (choice & 2U) != 0};
      if ((choice & 4U) != 0) s.seed = seed;
      s.offset = choice == seed ? 0 : seed % 7;
      s.delayed = 300;
      // The simulator is slow, so there the paths take turns.
      auto const ways = paths();
      check_cast<TestType>(
          x, s, true, std::same_as<Backend, keel::Cpu> ? ways : std::vector{ways[choice / 2 % 2]});
    }
  }
}

TEMPLATE_TEST_CASE("quantize takes a very long row", "", RowCast, MxCast) {
  MatrixShape const shape{1, 40000};
  check_cast<TestType>(spread_values<typename TestType::Source>(shape, 1), {shape}, false);
}

TEMPLATE_TEST_CASE("quantize keeps and counts what is not finite", "", EVERY_CAST) {
  MatrixShape const shape{20, 144};
  auto x = spread_values<typename TestType::Source>(shape, 2);
  x[0] = x[1500] = not_a_number();
  x[143] = infinity();
  x[2879] = -infinity();
  std::fill_n(x.begin() + 288, 144, infinity());
  for (bool const stochastic : {false, true}) {
    CastSetting s{shape};
    if (stochastic) s.seed = 5;
    check_cast<TestType>(x, s, true);
    Coded const got = TestType::run(backend(), x, s)[0];
    CHECK(got.counts.non_finite == 148);
    CHECK(keel::math::is_finite(got.counts.amax()));
    for (std::size_t const at : {0U, 143U, 300U, 1500U, 2879U})
      CHECK_FALSE(keel::math::is_finite(got.restored[at]));
    CHECK(keel::math::is_finite(got.restored[200]));
  }
}

TEMPLATE_TEST_CASE("quantize takes zeros, and the ends of fp32's range", "", CurrentCast, RowCast,
                   BlockCast, MxCast, WideMxCast, NvCast) {
  MatrixShape const shape{4, 160};
  for (double const size : {0.0, 1e-39, 1e-35, 3e38}) {
    INFO("size " << size);
    auto const x = random_values<typename TestType::Source>(640, 3, size);
    check_cast<TestType>(x, {shape}, false);
    Coded const got = TestType::run(backend(), x, {shape})[0];
    CHECK(got.counts.saturated == 0);
    CHECK(std::ranges::none_of(got.restored, is_nan));
  }
}

TEMPLATE_TEST_CASE("quantize rounds every 16-bit value as the types do", "", DelayedCast,
                   (CastKind<ScaleKind::delayed, e4m3, bfloat16>)) {
  std::vector<typename TestType::Source> all(65536);
  for (unsigned code = 0; code < all.size(); ++code)
    all[code].bits = static_cast<std::uint16_t>(code);
  check_cast<TestType>(all, {{256, 256}}, false, {backend()});
}

TEST_CASE("quantize rounds fp4's ties and their neighbours as the type does") {
  // With 6 in every block and 2688 in one, the other blocks' multiplier is 1.
  std::vector<float> x(16, 2688);
  for (int eighths = 0; eighths < 48; ++eighths) {
    float const size = static_cast<float>(eighths) / 8;
    for (float const near : {size, std::nextafter(size, 0.0F), std::nextafter(size, 9.0F), 6.0F})
      x.insert(x.end(), {near, -near});
  }
  check_cast<NvCast>(x, {{1, std::ssize(x)}}, false);
}

TEST_CASE("stochastic rounding is right in the mean, and follows its seed") {
  using Kind = CastKind<ScaleKind::delayed, e4m3, bfloat16>;
  CastSetting s{.shape = {64, 128}, .seed = 1};
  // Between normal values 1/8 apart, subnormal ones 2^-9 apart, and zero and the least.
  for (auto const& [value, gap] :
       {std::pair{1.03125, 0x1p-3}, {-0x1.6p-8, 0x1p-9}, {0x1p-12, 0x1p-9}}) {
    std::vector<bfloat16> const x(8192, value);
    auto const restored = Kind::run(backend(), x, s)[0].restored;
    // Four standard deviations of the mean at most.
    check_near(std::accumulate(restored.begin(), restored.end(), 0.0) / 8192, value, 0,
               4 * gap / 2 / std::sqrt(8192));
    ++*s.seed;
    CHECK((Kind::run(backend(), x, s)[0].restored != restored));
  }
}

TEST_CASE("MXFP8 saturates only under floor") {
  std::vector<float> x(64, 1);
  x[3] = -1.9F;
  CHECK(MxCast::run(backend(), x, {.shape = {2, 32}})[0].counts.saturated == 0);
  Coded const clipped = MxCast::run(backend(), x, {.shape = {2, 32}, .floor = true})[0];
  CHECK(clipped.counts.saturated == 1);
  CHECK(clipped.restored[3] == -1.75F);
}

TEST_CASE("codes are transposed, and MXFP8's scales tiled, after the cast") {
  for (MatrixShape const shape : {MatrixShape{0, 3}, {3, 5}, {144, 160}, {261, 35}}) {
    auto const x = spread_values<float>(shape, 4);
    Coded const plain = MxCast::model(x, {shape});
    ByteArray const codes(std::ssize(x), static_cast<std::size_t>(shape.rows % 2));
    ByteArray const scales(std::ssize(plain.scales));
    device().upload(codes.as<e4m3>(), plain.codes.data(), x.size());
    device().upload(scales.as<e8m0>(), plain.scales.data(), plain.scales.size());
    for (Backend const& path : paths()) {
      INFO(describe(path) << ", " << shape.rows << " rows");
      ByteArray const turned(std::ssize(x));
      keel::transpose_codes(path, turned.as<e4m3>(), codes.as<e4m3 const>(), shape);
      CHECK((turned.get() == transposed(plain.codes, shape)));
      ByteArray const tiled(keel::mxfp8_scale_count(shape, ScaleLayout::cublaslt));
      keel::tile_scales(path, tiled.as<e8m0>(), scales.as<e8m0 const>(), shape);
      CHECK((tiled.get() == MxCast::model(x, {shape, ScaleLayout::cublaslt}).scales));
    }
  }
}

TEST_CASE("an amax history follows its last steps, and no non-finite one") {
  keel::AmaxHistory<e4m3, Backend> history(backend(), {.length = 2, .margin = 1});
  ByteArray const codes(3);
  ByteArray const own(sizeof(CastCounts), 0, 0);
  auto const scale = [&] { return keel::detail::fetch(device(), history.scale().scale).scale; };
  auto const step = [&](float peak, float other = 0) {
    Array<bfloat16> const x({other, -peak, 0.0F});
    keel::quantize(backend(), keel::DelayedFp8{codes.as<e4m3>(), history.scale()}, x.data(), {1, 3},
                   {.counts = own.as<CastCounts>()});
    history.advance();
    return scale();
  };
  CHECK(scale() == 1);
  CHECK(step(0) == 1);
  CHECK(step(8) == 28);
  CHECK(step(32) == 7);
  CHECK(history.last_counts().saturated == 1);
  CHECK(step(1024, infinity()) == 7);
  CHECK(history.last_counts().non_finite == 1);
  history.advance();
  CHECK(history.amaxes() == std::vector<float>{32, 8});
  CHECK(step(2) == 7);
  CHECK(step(1) == 112);
  CHECK(words_of(own.read<CastCounts>()) == words_of({18, 2, 0, 1, bits_of(1024)}));

  history.restore(std::vector<float>{4, 16});
  CHECK(scale() == 14);
  CHECK(step(1) == 56);
  check_refused([&] { history.restore(std::vector<float>(3)); }, {"2 entries", "3"});
  check_refused([&] { history.restore(std::vector<float>{1, -5}); }, {"amax", "-5"});
  check_refused([] { keel::AmaxHistory<e4m3, Backend>(backend(), {.length = 0}); },
                {"length", "0"});
  check_refused([] { keel::AmaxHistory<e4m3, Backend>(backend(), {.margin = -1}); },
                {"margin", "-1"});
}

TEST_CASE("casts refuse bad arrays by name") {
  Array const x(std::vector<float>(64));
  Array const y(std::vector<bfloat16>(64));
  ByteArray const memory(512);
  auto* const codes = memory.as<e4m3>();
  auto* const scales = memory.as<e8m0>() + 128;
  auto* const tensors = memory.as<TensorScale>() + 8;
  Backend const b = backend();
  using keel::Mxfp8, keel::TensorFp8;
  auto const refused = [&](Mxfp8<e4m3> to, MatrixShape shape,
                           std::initializer_list<std::string_view> parts) {
    check_refused([&] { keel::quantize(b, to, x.data(), shape); }, parts);
  };
  refused({codes, scales}, {-2, 32}, {"quantize", "negative", "{-2, 32}"});
  refused({codes, scales}, {1L << 30, 1L << 30}, {"2^43"});
  refused({nullptr, scales}, {2, 32}, {"quantize's codes", "null"});
  refused({codes, nullptr}, {2, 32}, {"quantize's scales", "null"});
  refused({codes, scales - 65}, {2, 32}, {"scales", "overlaps", "codes"});
  refused({reinterpret_cast<e4m3*>(x.data()), scales}, {2, 32}, {"source", "overlaps", "codes"});
  Mxfp8 const floored{codes + 64, scales + 2, ScaleLayout::row_major, keel::MxRounding::floor};
  check_refused([&] { keel::quantize(b, Mxfp8{codes, scales}, floored, x.data(), {2, 32}); },
                {"MxRounding"});
  check_refused([&] { keel::quantize(b, floored, floored, x.data(), {2, 32}); },
                {"transposed codes", "overlaps"});
  check_refused([&] { keel::quantize(b, TensorFp8<e4m3>{codes, nullptr}, y.data(), {2, 32}); },
                {"tensor scale", "null"});
  check_refused(
      [&] {
        keel::quantize(b, TensorFp8{codes, tensors}, TensorFp8{codes + 64, tensors + 1}, y.data(),
                       {2, 32});
      },
      {"one tensor scale"});
  check_refused([&] { keel::dequantize(b, x.data(), Mxfp8<e4m3 const>{codes, nullptr}, {2, 32}); },
                {"dequantize's scales", "null"});
  check_refused([&] { keel::transpose_codes(b, codes, codes + 1, {2, 32}); }, {"overlaps"});
  check_refused([&] { keel::tile_scales(b, scales - 128, scales, {2, 32}); },
                {"512 bytes", "overlaps"});
  check_refused([] { return keel::mxfp8_scale_count({4, -1}); }, {"mxfp8_scale_count", "{4, -1}"});
  static_assert(!keel::WritableQuantized<Mxfp8<e4m3, e8m0 const>>);
}

namespace {

template <class T>
std::vector<T> reference_values(Reference const& list) {
  std::vector<T> values;
  for (double const x : list.numbers()) values.push_back(static_cast<T>(x));
  return values;
}

MatrixShape reference_shape(Reference const& entry) {
  return {entry["shape"].at(0).integer(), entry["shape"].at(1).integer()};
}

}  // namespace

TEST_CASE("MXFP8 and NVFP4 give torchao's codes and scales", "[reference]") {
  Reference const file = Reference::load("block_scaling.json");
  int checked = 0;
  for (std::string const format : {"mxfp8", "nvfp4"}) {
    for (Reference const& entry : file[format].items()) {
      std::string const name = entry["name"].text();
      if (name == "inf" || name == "nan") continue;  // torchao hides or spreads them.
      Reference const wanted = entry["odd"].is_null() ? entry : entry["by_rule"];
      bool const mx = format == "mxfp8";
      auto* const run = !mx                                 ? NvCast::run
                        : entry["element"].text() == "e4m3" ? MxCast::run
                                                            : WideMxCast::run;
      for (Backend const& path : paths()) {
        INFO(describe(path) << ", " << format << " " << name);
        Coded const got = run(
            path, reference_values<float>(entry["x"]),
            {.shape = reference_shape(entry), .floor = mx && entry["scale_mode"].text() == "floor"},
            true, false)[0];
        CHECK(got.codes == reference_values<std::uint8_t>(wanted[mx ? "codes" : "packed"]));
        CHECK(got.scales == reference_values<std::uint8_t>(wanted["scales"]));
        if (!mx) CHECK(got.tensor.inverse == static_cast<float>(wanted["tensor_scale"].number()));
      }
      ++checked;
    }
  }
  CHECK(checked == 47);
}

TEST_CASE("tiled scales lie where torchao puts them", "[reference]") {
  for (Reference const& entry : Reference::load("block_scaling.json")["tiled_layout"].items()) {
    auto const [rows, blocks] = reference_shape(entry);
    Codes plain(static_cast<std::size_t>(rows * blocks));
    for (std::size_t i = 0; i < plain.size(); ++i)
      plain[i] = static_cast<std::uint8_t>(i % 251 + 1);
    Codes wanted;
    for (long const index : reference_values<long>(entry["index"]))
      wanted.push_back(index < 0 ? 0 : plain.data()[index]);
    ByteArray const from(rows * blocks);
    ByteArray const to(keel::mxfp8_scale_count({rows, 32 * blocks}, ScaleLayout::cublaslt));
    device().upload(from.as<e8m0>(), plain.data(), plain.size());
    keel::tile_scales(backend(), to.as<e8m0>(), from.as<e8m0>(), {rows, 32 * blocks});
    CHECK((to.get() == wanted));
  }
}

#undef EVERY_CAST

}  // namespace test
