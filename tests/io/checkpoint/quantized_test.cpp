#include <keel/io/export_weights.hpp>
#include <keel/io/load_weights.hpp>
#include <keel/io/safetensors.hpp>
#include <keel/quantize.hpp>

#include "io/checkpoint/stored.hpp"

namespace test {
namespace {

using keel::ExportQuantization;

/// A run with a vector and one other tensor.
struct MatrixRun {
  TestEngine<half> engine;

  MatrixRun(Rank& rank, keel::Shape const& shape, int stage = 0, bool frozen = false)
      : engine{rank.backend, declared(shape, frozen), rank.comm,
               keel::Sharding{stage, keel::Reduction::ordered, false, 32768},
               keel::LockedGlobalBatch{.samples = 4}} {}

  void fill(std::vector<float> const& matrix) {
    engine.initialize([&](keel::TensorInit const& tensor) {
      std::ranges::fill(tensor.values, 0.1F);
      if (tensor.name == "w") std::ranges::copy(matrix, tensor.values.begin());
    });
  }

 private:
  static keel::Parameters<half> declared(keel::Shape const& shape, bool frozen) {
    keel::Parameters<half> params;
    params.declare<float>("bias", 3);
    params.declare("w", shape, {.frozen = frozen});
    return params;
  }
};

constexpr keel::MatrixShape exported_shape{731, 96};

/// Blocks of many sizes, with one of zeros, and the largest value near the end.
std::vector<float> uneven_matrix() {
  std::vector<float> values(static_cast<std::size_t>(exported_shape.rows * exported_shape.cols));
  for (std::size_t i = 32; i < values.size(); ++i) {
    values[i] = std::ldexp(static_cast<float>(i * 7919 % 65521) / 65536 - 0.5F,
                           -static_cast<int>(i / 16 % 23));
  }
  values[values.size() - 40] = -3.3F;
  return values;
}

template <std::copyable T>
bool same_bytes(keel::StoredTensor const& stored, std::vector<T> const& expected) {
  return std::ranges::equal(stored.bytes, std::as_bytes(std::span(expected)));
}

/// Exports from two layouts, and expects the codes of `quantize` and the values of `dequantize`.
template <std::copyable Code>
keel::SafetensorsFile check_round_trip(Folder const& folder, ExportQuantization quantization,
                                       keel::Quantized auto view, std::vector<Code> const& codes) {
  std::vector<float> const matrix = uneven_matrix();
  std::vector<float> restored(matrix.size());
  keel::quantize(keel::Cpu{.threads = 1}, view, matrix.data(), exported_shape);
  keel::dequantize(keel::Cpu{.threads = 1}, restored.data(), view, exported_shape);
  for (auto const& [world, stage] : {std::pair(1, 0), std::pair(3, 3)}) {
    Path const path = folder / std::to_string(world);
    auto const masters = on_ranks(world, [&, sharding = stage](Rank& rank) {
      MatrixRun run(rank, {exported_shape.rows, exported_shape.cols}, sharding);
      run.fill(matrix);
      keel::export_weights(run.engine, path,
                           {.dtype = keel::DType::bf16, .quantization = quantization});
      bool const quiet = keel::load_weights(run.engine, path).notes.empty();
      return std::pair(run.engine.master("w"), quiet);
    });
    CHECK((masters[0] == std::pair(restored, true)));
    CHECK((read_file(path) == read_file(folder / "1")));
  }
  keel::SafetensorsFile file(folder / "3");
  CHECK(same_bytes(file.at("w"), codes));
  CHECK(file.at("w").shape == keel::Shape{731, 96});
  CHECK(file.at("bias").dtype == "BF16");
  return file;
}

template <keel::Fp8Type Code>
void check_tensor_scale(ExportQuantization quantization, std::string_view dtype) {
  Folder const folder;
  std::vector<Code> codes(uneven_matrix().size());
  keel::TensorScale scale{};
  keel::SafetensorsFile const file =
      check_round_trip(folder, quantization, keel::TensorFp8{codes.data(), &scale}, codes);
  CHECK(file.at("w").dtype == dtype);
  CHECK(file.read<float>("w_scale") == std::vector{scale.inverse});
}

/// The masters of a tensor of `shape` after loading a file.
std::vector<float> loaded_from(std::vector<Stored> const& tensors, keel::Shape const& shape,
                               int world = 1) {
  Folder const folder;
  write_tensors(folder / "model.safetensors", tensors);
  return on_ranks(world, [&](Rank& rank) {
    MatrixRun run(rank, shape, 3);
    run.fill({});
    static_cast<void>(keel::load_weights(run.engine, folder.path(), {.skip = {"bias"}}));
    return run.engine.master("w");
  })[0];
}

/// fp32 scales of 1, 2, 3 and so on.
Stored counting(std::string name, keel::Shape const& shape) {
  std::string bytes;
  for (std::int64_t i = 1; i <= keel::detail::checked_count(name, shape); ++i)
    bytes += repeated(static_cast<float>(i), 1);
  return {std::move(name), "F32", shape, bytes};
}

}  // namespace

TEST_CASE("quantized exports hold what the casts give, from any layout, and load again") {
  check_tensor_scale<keel::e4m3>(ExportQuantization::fp8_e4m3, "F8_E4M3");
  check_tensor_scale<keel::e5m2>(ExportQuantization::fp8_e5m2, "F8_E5M2");
  std::size_t const count = uneven_matrix().size();
  {
    Folder const folder;
    std::vector<keel::e4m3> codes(count);
    std::vector<keel::e8m0> scales(count / 32);
    auto const file = check_round_trip(folder, ExportQuantization::mxfp8,
                                       keel::Mxfp8{codes.data(), scales.data()}, codes);
    CHECK(file.at("w_scale").dtype == "F8_E8M0");
    CHECK(file.at("w_scale").shape == keel::Shape{731, 3});
    CHECK(same_bytes(file.at("w_scale"), scales));
  }
  Folder const folder;
  std::vector<keel::e2m1x2> pairs(count / 2);
  std::vector<keel::e4m3> scales(count / 16);
  keel::TensorScale whole{};
  auto const file = check_round_trip(folder, ExportQuantization::nvfp4,
                                     keel::Nvfp4{pairs.data(), scales.data(), &whole}, pairs);
  CHECK(file.at("w").dtype == "F4");
  CHECK(same_bytes(file.at("w_scale"), scales));
  CHECK(file.read<float>("w_scale_2") == std::vector{whole.inverse});
}

TEST_CASE("a quantized export takes the chosen matrices, and refuses what it cannot scale") {
  Folder const folder;
  auto const error = [&](std::int64_t cols, float last, keel::ExportOptions const& options) {
    std::string const matrix =
        repeated(1.0F, static_cast<std::size_t>(8 * cols - 1)) + repeated(last, 1);
    write_tensors(folder / "in", {{"w", "F32", {8, cols}, matrix}, counting("bias", 3)});
    auto const errors = errors_on_ranks(2, [&](Rank& rank) {
      MatrixRun run(rank, {8, cols}, 3, true);
      static_cast<void>(keel::load_weights(run.engine, folder / "in"));
      keel::export_weights(run.engine, folder / "out", options);
    });
    CHECK(errors[0] == errors[1]);
    return errors[0];
  };
  keel::ExportOptions options{.quantization = ExportQuantization::mxfp8};
  check_mentions(error(48, 1, options), {"'w'", "{8, 48}", "blocks of 32", "should_quantize"});
  check_mentions(error(32, -INFINITY, options), {"'w' has -inf at index 255"});
  check_mentions(error(32, 1, {.quantization = ExportQuantization{9}}), {"unknown value 9"});
  check_mentions(error(32, 1, {.should_quantize = [](std::string_view) { return true; }}),
                 {"quantization is none"});
  options.rename = [](std::string_view name) { return name == "w" ? "w" : "w_scale"; };
  check_mentions(error(32, 1, options), {"'w_scale' twice"});
  CHECK(listing(folder.path()) == Names{"in"});

  options.rename = {};
  options.should_quantize = [](std::string_view name) { return name != "w"; };
  CHECK(error(48, 1, options).empty());
  keel::SafetensorsFile const file(folder / "out");
  CHECK(file.tensors().size() == 2);
  CHECK(file.at("w").dtype == "F32");
}

TEST_CASE("the shape of the scales says which elements each covers") {
  constexpr std::int64_t rows = 130;
  constexpr std::int64_t cols = 261;
  Stored const twos{"w", "F8_E4M3", {2, rows, cols}, std::string(2 * rows * cols, '\x40')};
  auto const check = [&](Stored const& scales, std::int64_t height, std::int64_t width) {
    std::int64_t const down = (rows + height - 1) / height;
    std::int64_t const across = (cols + width - 1) / width;
    std::vector<float> expected;
    for (std::int64_t i = 0; i < 2 * rows * cols; ++i) {
      std::int64_t const row = i / (rows * cols) * down + i / cols % rows / height;
      auto const block = row * across + i % cols / width;
      expected.push_back(static_cast<float>(2 * (1 + block)));
    }
    CHECK((loaded_from({twos, scales}, twos.shape, width == 128 ? 3 : 1) == expected));
  };
  check(counting("w_scale_inv", {2, 2, 3}), 128, 128);
  check(counting("w_scale", {2, rows, 3}), 1, 128);
  check(counting("w_scale", {2, rows, 9}), 1, 32);
  check(counting("w_scale", {2, rows, 1}), 1, cols);
  check(counting("w_scale", {2, rows}), 1, cols);
  check(counting("w_scale", {2, 1, 1}), rows, cols);
}

TEST_CASE("fp4 pairs and powers of two may be stored as bytes") {
  Stored const pairs{"w", "U8", {1, 32}, std::string(32, '\xf1')};  // 0.5 and -6
  std::vector<float> values = loaded_from({pairs, {"w_scale", "U8", {1, 2}, "\x7f\x81"}}, {1, 64});
  CHECK((values[0] == 0.5F && values[31] == -6 && values[32] == 2 && values[63] == -24));
  values = loaded_from({pairs,
                        {"w_scale", "F8_E4M3", {1, 4}, {0x38, 0x40, 0x38, 0x48}},
                        {"w_scale_2", "F32", 1, repeated(3.0F, 1)}},
                       {1, 64});
  CHECK((values[0] == 1.5F && values[17] == -36 && values[62] == 6));
}

TEST_CASE("scales that are missing, not finite or of no known shape are refused") {
  Folder const folder;
  auto const load = [&](std::vector<Stored> const& tensors) {
    write_tensors(folder / "model.safetensors", tensors);
    return errors_on_ranks(2, [&](Rank& rank) {
      MatrixRun run(rank, {4, 32}, 3);
      run.fill({});
      try {
        auto const report = keel::load_weights(run.engine, folder.path(), {.allow_missing = true});
        throw std::logic_error(joined(report.notes));
      } catch (std::invalid_argument const&) {
        if (run.engine.master("w") == std::vector(128, 0.1F)) throw;
      }
    })[1];
  };
  Stored const fp8{"w", "F8_E4M3", {4, 32}, std::string(128, '\x40')};
  Stored const fp4{"w", "F4", {4, 32}, std::string(64, '\x11')};
  Stored const blocks{"w_scale", "F8_E4M3", {4, 2}, std::string(8, '\x40')};
  Stored const one = counting("w_scale", 1);
  check_mentions(load({fp8, counting("w_scale", {2, 2})}), {"'w_scale'", "{2, 2}", "{4, 32}"});
  check_mentions(load({fp8, {"w_scale", "F32", 4, repeated(1.0F, 3) + repeated(NAN, 1)}}),
                 {"'w_scale'", "has nan at index 3"});
  check_mentions(load({fp8, {"w_scale", "F8_E8M0", {4, 1}, "\x7f\xff\x7f\x7f"}}), {"at index 1"});
  check_mentions(load({fp8, {"w_scale", "F32", 1, repeated(-2.0F, 1)}}), {"has -2 at index 0"});
  check_mentions(load({fp8, {"w_scale", "I32", 1, "1234"}}), {"'w_scale'", "is I32"});
  check_mentions(load({fp8, one, counting("w_scale_inv", 1)}), {"has both"});
  check_mentions(load({fp4}), {"is F4", "without 'w_scale'"});
  check_mentions(load({fp4, blocks}), {"without 'w_scale_2'"});
  check_mentions(load({fp4, blocks, counting("w_scale_2", 2)}), {"must be one number"});
  check_mentions(load({{"w", "U8", {4, 32}, fp8.bytes}, one}), {"is U8"});
  check_mentions(load({fp8, {"bias", "F8_E4M3", 3, "abc"}, counting("bias_scale", 1)}),
                 {"no 'w_scale', though 'bias' has"});
  check_mentions(load({fp8}), {"no scales, which are loaded as they are: 'w'"});
}

}  // namespace test
