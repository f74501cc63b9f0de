#include <keel/io/export_weights.hpp>
#include <keel/io/load_weights.hpp>
#include <keel/io/safetensors.hpp>

#include "io/checkpoint/stored.hpp"

namespace test {

TEST_CASE("exported weights are whole tensors, and the same file from any layout") {
  Folder const folder;
  RunView seen;
  for (auto const& [world, stage] : {std::pair(1, 0), std::pair(2, 1), std::pair(3, 3)}) {
    Path const path = folder / std::to_string(world);
    seen = view_after(world, {.stage = stage, .wide = 70001}, [&](SmallRun& run) {
      keel::export_weights(run.start(1).engine(), path);
      keel::export_weights(run.engine(), folder / "new/narrow",
                           {.dtype = keel::DType::bf16, .prefix = "model."});
    });
    CHECK(read_file(path) == read_file(folder / "1"));
  }
  keel::SafetensorsFile const file(folder / "3");
  CHECK(file.tensors().size() == 5);
  CHECK(file.at("embed").shape == keel::Shape{17, 31});
  CHECK(file.read<float>("a.weight") == seen.arrays[3]);
  keel::SafetensorsFile const narrow(folder / "new/narrow");
  CHECK(narrow.at("model.a.weight").dtype == "BF16");
  CHECK(narrow.read<float>("model.a.weight").back() == keel::bfloat16(seen.arrays[3].back()));

  RunView const loaded = view_after(2, {.stage = 3, .wide = 70001}, [&](SmallRun& run) {
    static_cast<void>(keel::load_weights(run.engine(), folder / "3"));
    keel::export_weights(run.engine(), folder / "again");
  });
  CHECK(loaded.attempts == 0);
  CHECK(read_file(folder / "again") == read_file(folder / "3"));
}

TEST_CASE("an export refuses what it would lose") {
  Folder const folder;
  BrainRun run({1.0F, 131072.0F});
  check_refused([&] { keel::export_weights(run.opt, folder / "x", {.dtype = keel::DType::f16}); },
                {"'w' has 131072 at index 1", "fp16"});
  auto const errors = errors_on_ranks(2, [&](Rank& rank) {
    PeerRun peer(rank, {{"w", {rank.number}}, {"gain", {7}}});
    auto const own = [&](std::string_view name) {
      return std::string(name) + std::to_string(rank.number);
    };
    keel::export_weights(peer.opt, folder / "parts", {.rename = own});
    keel::export_weights(peer.opt, folder / "x");
  });
  for (std::string const& error : errors) check_mentions(error, {"'w' twice"});
  check_mentions(errors_on_ranks(1,
                                 [&](Rank& rank) {
                                   keel::export_weights(SmallRun(rank, {}).engine(), folder / "x");
                                 })[0],
                 {"before initialize"});
  CHECK(listing(folder.path()) == Names{"parts"});
  keel::SafetensorsFile const parts(folder / "parts");
  CHECK(parts.tensors().size() == 3);
  CHECK(parts.read<float>("w1") == std::vector<float>{1});
}

TEST_CASE("an indexed set of files loads in any float type, and says what did not fit") {
  Folder const folder;
  write_tensors(folder / "one.safetensors",
                {{"model.wte", "F64", {17, 31}, repeated(1 + 0x1p-20, 527)},
                 {"model.a.gain", "F8_E4M3", 70, std::string(70, '\xc0')}});
  write_tensors(folder / "two.safetensors",
                {{"model.a.weight", "BF16", 9000, repeated(keel::bfloat16(-131072), 9000)},
                 {"model.a.frozen", "F16", 6, repeated(half(-INFINITY), 6)}});
  write_file(folder / "model.safetensors.index.json", R"({"metadata": {"total_size": 1},
      "weight_map": {"model.wte": "one.safetensors", "model.a.gain": "one.safetensors",
      "model.a.weight": "two.safetensors", "model.a.frozen": "two.safetensors",
      "vision": "not downloaded.safetensors"}})");
  keel::LoadWeightsOptions options{.prefix = "model.", .rename = [](std::string_view name) {
                                     return std::string(name == "embed" ? "wte" : name);
                                   }};
  std::vector<keel::LoadedWeights> reports(2);
  auto const load = [&](SmallRun& run) {
    reports[static_cast<std::size_t>(run.engine().rank())] =
        keel::load_weights(run.start(0).engine(), folder.path(), options);
  };
  check_mentions(refusal_of(2, {.wide = 9000}, load),
                 {"lacks 'a.empty'", "has 'vision'", "allow_missing"});
  options.allow_missing = true;
  for (int const stage : {0, 3}) {
    RunView const seen = view_after(2, {.stage = stage, .wide = 9000}, load);
    CHECK(seen.arrays[0] == std::vector<float>(527, 1 + 0x1p-20F));
    CHECK(seen.arrays[3] == std::vector<float>(9000, -131072));
    CHECK(seen.arrays[6] == std::vector<float>(70, -2));
    for (keel::LoadedWeights const& report : reports) {
      CHECK(report.missing == std::vector<std::string>{"a.empty"});
      CHECK(report.unused == std::vector<std::string>{"vision"});
      CHECK(report.out_of_range.size() == 1);
      check_mentions(joined(report.notes),
                     {"'a.weight' has 9000 values outside fp16's range, up to 131072"});
    }
  }
}

TEST_CASE("weights that would be wrong are refused before any is loaded") {
  Folder const folder;
  BrainRun run({5.0F, 5.0F}, {}, {"w", "head"});
  Stored const good{"w", "F32", 2, repeated(1.0F, 2)};
  auto const load = [&](std::vector<Stored> const& tensors) {
    write_tensors(folder / "model.safetensors", tensors);
    return keel::load_weights(run.opt, folder.path(), {.allow_missing = true});
  };
  auto const check = [&](std::vector<Stored> const& tensors, std::string_view cause) {
    check_refused([&] { return load(tensors); }, {"model.safetensors", cause});
  };
  check_refused([&] { return keel::load_weights(run.opt, folder.path()); }, {"has neither"});
  check({{"model.w", "F32", 2, good.bytes}}, "lacks 'w', but has 'model.w'");
  check({{"w", "F32", {2, 1}, good.bytes}}, "has the shape {2, 1}, but 'w' has {2}");
  check({{"w", "I32", 2, good.bytes}}, "is I32");
  check({{"w", "F32", 2, repeated(1.0F, 1) + repeated(NAN, 1)}}, "has nan at index 1");
  check({{"w", "F8_E4M3", 2, "ab"}, {"w_scale_inv", "F32", 2, good.bytes}}, "need one scale");
  check({good, {"head", "F32", 2, repeated(2.0F, 2)}}, "the program ties them");
  for (auto const& [index, cause] :
       {std::pair(R"({"weight_map": {"w": "../w"}})", "inside the same folder"),
        std::pair(R"({"weight_map": {"w": "other"}})", "which lacks it"),
        std::pair(R"({"weight_map": []})", "must be an object"),
        std::pair(R"({"n_layer": 12})", "has no 'weight_map'")}) {
    write_tensors(folder / "other", {});
    write_file(folder / "index.json", index);
    check_refused([&] { return keel::load_weights(run.opt, folder / "index.json"); },
                  {"index.json", cause});
  }
  CHECK(run.opt.master("w") == std::vector<float>{5, 5});
  CHECK(load({{"head", "F32", 2, good.bytes}}).notes.empty());
  CHECK(load({good, {"head", "F16", 2, repeated(half(1), 2)}}).notes.empty());
  CHECK(run.weights[1] == 1);
}

}  // namespace test
