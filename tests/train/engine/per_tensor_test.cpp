#include <cmath>

#include "support/grouped_run.hpp"
#include "support/model.hpp"

namespace test {
namespace {

/// One of a `GroupedRun`'s tensors after some steps, in an optimizer that has only its rule.
template <keel::UpdateRule Rule>
std::vector<float> stepped_alone(Rule const& rule, std::size_t tensor, int steps) {
  Single<half> const model(GroupedRun::first_values(tensor));
  Plain<half, Rule> opt{backend(), model.params, rule};
  for (int step = 0; step < steps; ++step) {
    model.grads.set(GroupedRun::gradient(tensor, step));
    opt.step();
  }
  return opt.master("w");
}

struct ResidualState : keel::Fp32State {
  template <keel::ElementAccess Io, keel::Element W>
  KEEL_HD static auto load_weight(Io io, W const* weights, [[maybe_unused]] Master<W> const* rest) {
    auto value = io.load(weights);
    if constexpr (sizeof(W) == 2) value += io.load(rest);
    return value;
  }
  template <keel::ElementAccess Io, keel::Element W, keel::math::Value V>
  KEEL_HD static void store_weight(Io io, W* weights, [[maybe_unused]] Master<W>* rest, V /*value*/,
                                   V in_range, keel::RoundingRng /*rng*/) {
    io.store(weights, in_range);
    if constexpr (sizeof(W) == 2) io.store(rest, in_range - keel::math::round_to<W>(in_range));
  }
};

double distance_between(std::vector<float> const& a, std::vector<float> const& b) {
  double squares = 0;
  for (std::size_t i = 0; i < a.size(); ++i) squares += std::pow(double{a[i]} - b[i], 2);
  return std::sqrt(squares);
}

}  // namespace

TEST_CASE("rules mix in an engine under every strategy, and each tensor's figures follow") {
  std::vector<std::vector<float>> const expected{stepped_alone(GroupedRun::adam, 0, 2),
                                                 stepped_alone(GroupedRun::lion, 1, 2),
                                                 stepped_alone(GroupedRun::adam, 2, 2)};
  double const moved = distance_between(expected[1], stepped_alone(GroupedRun::lion, 1, 1));
  Array<half> const last_gradient(GroupedRun::gradient(1, 1));
  keel::GradStats const stats =
      keel::grad_stats(backend(), last_gradient.data(), last_gradient.size());

  struct Figures {
    std::vector<std::vector<float>> masters;
    keel::TensorNorms norms;
    keel::GradStats clean;
    keel::GradStats spoiled;
  };
  std::vector<keel::TensorNorms> all_norms;
  for (keel::Sharding const& sharding : strategies()) {
    INFO(describe(sharding));
    for (Figures const& seen : on_ranks(2, [&](Rank& rank) {
           GroupedRun run(rank, sharding);
           run.step();
           run.engine.track_norms();
           run.step();
           Figures figures{{}, run.engine.norms().at(1), run.engine.grad_stats("matrix"), {}};
           run.step("gain");
           figures.spoiled = run.engine.grad_stats("gain");
           for (char const* name : GroupedRun::names)
             figures.masters.push_back(run.engine.master(name));
           return figures;
         })) {
      CHECK((seen.masters == expected));
      CHECK(seen.norms.name == "matrix");
      check_near(seen.norms.update, moved, 5e-6);
      check_near(seen.norms.weight, distance_between(expected[1], std::vector<float>(40001)), 5e-6);
      all_norms.push_back(seen.norms);
      CHECK(seen.norms.update == all_norms[0].update);
      CHECK(seen.norms.weight == all_norms[0].weight);
      check_near(seen.clean.norm, stats.norm, 5e-6);
      CHECK(seen.clean.max_abs == stats.max_abs);
      CHECK(seen.spoiled.non_finite == 1);
      CHECK(seen.spoiled.first_non_finite == 70);
    }
  }
}

TEST_CASE("an engine leaves alone a tensor that has no gradient, whatever is written for it") {
  std::vector<half> const first = GroupedRun::first_values(1);
  for (keel::Sharding const& sharding : strategies()) {
    if (sharding.stage == 2) continue;
    INFO(describe(sharding));
    auto const masters = on_ranks(2, [&](Rank& rank) {
      GroupedRun run(rank, sharding);
      run.engine.set_has_gradient("matrix", false);
      run.engine.set_has_gradient("gain", false);  // Its weight decay must not apply either.
      run.step("matrix");
      std::vector<float> const gain = run.engine.master("gain");
      std::vector seen{run.engine.master("matrix"), run.engine.master("plain")};
      run.engine.set_has_gradient("matrix", true);
      run.step();
      seen.push_back(run.engine.master("matrix"));
      seen.push_back(gain);
      return seen;
    })[1];
    CHECK((masters[0] == std::vector<float>(first.begin(), first.end())));
    CHECK((masters[1] == stepped_alone(GroupedRun::adam, 0, 1)));
    CHECK((masters[2] != masters[0]));
    CHECK((masters[3] == stepped_alone(GroupedRun::adam, 2, 0)));
  }
}

TEST_CASE("an engine refreshes one master from rank 0, and keeps the others' low bits") {
  for (keel::Sharding const& sharding : strategies(1)) {
    if (sharding.reduction != keel::Reduction::ordered) continue;
    INFO(describe(sharding));
    auto const seen = on_ranks(2, [&](Rank& rank) {
      GroupedRun run(rank, sharding);
      run.step();
      rank.write(run.borrowed[2], std::vector<half>(77, static_cast<float>(3 + rank.number)));
      run.engine.refresh_master("gain");
      return std::vector{run.engine.master("gain"), rank.read(run.borrowed[2], 77),
                         run.engine.master("plain")};
    })[1];
    CHECK(seen[0] == std::vector<float>(77, 3));
    CHECK(seen[1] == seen[0]);
    CHECK((seen[2] == stepped_alone(GroupedRun::adam, 0, 1)));
  }
  auto const errors = errors_on_ranks(
      1, [](Rank& rank) { GroupedRun(rank, {.stage = 2}).engine.refresh_master("gain"); });
  check_mentions(errors[0], {"'gain' is declared"});
}

TEST_CASE("a digest sees the weights where a user's fp32 master is only what they lack") {
  auto const digests = on_ranks(1, [](Rank& rank) {
    keel::Parameters<half> params;
    params.declare("w", 3);
    keel::Engine engine{rank.backend, params, rank.comm, keel::Sgd{}, ResidualState{}};
    std::vector<std::uint64_t> seen;
    for (float const value : {1.0F, 2.0F}) {
      engine.initialize([&](keel::TensorInit const& w) { std::ranges::fill(w.values, value); });
      seen.push_back(engine.digest());
    }
    return seen;
  })[0];
  CHECK(digests[0] != digests[1]);
}

}  // namespace test
