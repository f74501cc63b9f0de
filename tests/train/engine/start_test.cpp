#include "support/engine.hpp"

namespace test {

struct Setup {
  std::int64_t rows = 4;
  keel::AdamW rule = {};
  keel::Sharding sharding = {};
  keel::LockedGlobalBatch batch = {.samples = 6};
  float value = 1;
};

/// Starts three ranks, of which the last has `odd` settings, and checks the error on each.
void check_start(Setup const& odd, std::initializer_list<std::string_view> parts,
                 Setup const& usual = {}) {
  for (std::string const& error : errors_on_ranks(3, [&](Rank& rank) {
         Setup const setup = rank.number == 2 ? odd : usual;
         keel::Parameters<half> params;
         params.declare("proj", {setup.rows, 3});
         TestEngine<half> engine{rank.backend, params,         rank.comm,
                                 setup.rule,   setup.sharding, setup.batch};
         engine.initialize([&](keel::TensorInit const& tensor) { tensor.values[7] = setup.value; });
       })) {
    check_mentions(error, parts);
  }
}

TEST_CASE("ranks that differ are refused on every rank by name") {
  check_start({.rows = 5}, {"'proj' {4, 3}", "rank 2", "'proj' {5, 3}"});
  check_start({.rule = {.beta2 = 0.95}}, {"AdamW.beta2 = 0.999", "AdamW.beta2 = 0.95"});
  check_start({.sharding = {3}}, {"Sharding.stage = 0", "Sharding.stage = 3"});
  check_start({.batch = {.samples = 6, .data = {.seed = 9}}}, {"Dataset.seed = 9"});
}

TEST_CASE("a setting that is bad on one rank is refused on every rank") {
  check_start({.rule = {.lr = -1}}, {"AdamW.lr", "-1"});
  check_start({.sharding = {4}}, {"Sharding.stage", "4"});
  check_start({}, {"'proj'", "70000", "index 7", "fp16"}, {.value = 70000});
}

TEST_CASE("whatever one rank throws while it fills a tensor stops every rank") {
  struct Foreign {};
  std::vector<std::string> const errors = errors_on_ranks(2, [](Rank& rank) {
    keel::Parameters<half> params;
    params.declare("w", 1);
    TestEngine<half> engine{rank.backend, params, rank.comm};
    try {
      engine.initialize([&](keel::TensorInit const&) {
        if (rank.number == 0) throw Foreign{};
      });
    } catch (Foreign const&) {
      throw std::invalid_argument("its own exception");
    }
  });
  check_mentions(errors[0], {"its own exception"});
  check_mentions(errors[1], {"rank 0 failed", "unknown type"});
}

TEST_CASE("tensors that an engine cannot hold or has not been given are refused") {
  auto const error = [](std::function<void(Rank&, keel::Parameters<half>&)> const& work) {
    return errors_on_ranks(1, [&](Rank& rank) {
      keel::Parameters<half> params;
      work(rank, params);
    })[0];
  };
  check_mentions(error([](Rank& rank, keel::Parameters<half>& params) {
                   params.add("w", rank.hold<half>({1}), rank.hold<half>({1}), 1);
                   TestEngine<half> const engine{rank.backend, params, rank.comm, keel::Zero2{}};
                 }),
                 {"'w' is borrowed", "stage 2"});
  check_mentions(error([](Rank& rank, keel::Parameters<half>& params) {
                   params.declare("w", 1);
                   TestEngine<half>{rank.backend, params}.step();
                 }),
                 {"before initialize"});
}

TEST_CASE("masters start with more precision than their weights") {
  auto const masters = on_ranks(2, [](Rank& rank) {
    keel::Parameters<half> params;
    params.declare("w", 5000);
    TestEngine<half> engine{rank.backend, params, rank.comm, keel::Zero3{.offload = true}};
    engine.initialize(
        [](keel::TensorInit const& tensor) { std::ranges::fill(tensor.values, 1 + 0x1p-20F); });
    return engine.master("w");
  });
  CHECK(masters[0] == std::vector<float>(5000, 1 + 0x1p-20F));
}

}  // namespace test
