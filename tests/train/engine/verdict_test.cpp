#include <csignal>

#include "support/engine.hpp"

namespace test {

TEST_CASE("an overflow on one rank is skipped by all") {
  std::vector<Given> script(4, {std::vector<float>(9000, 1)});
  script[2].gradient[8500] = infinity();
  for (keel::Sharding const& sharding : strategies()) {
    INFO(describe(sharding));
    auto const ranks = run_script(4, sharding, script, unclipped, keel::DynamicScale{.initial = 8});
    for (Seen const& seen : ranks) {
      check_mentions(to_string(seen.report),
                     {"skipped", "'w' at index 8500", "rank 2, micro-batch 2", "8 -> 4"});
      CHECK(seen.master == std::vector<float>(9000, 1));
      CHECK(seen.calls == ranks[0].calls);
    }
  }
}

TEST_CASE("a NaN loss on one rank is blamed on the forward pass by all") {
  for (Seen const& seen : run_script(2, {}, {{{1}}, {{1}, 1, not_a_number()}})) {
    CHECK(seen.report.cause == keel::Cause::non_finite_loss);
  }
}

/// Steps with one borrowed fp32 tensor until `done`, and returns the attempts made and the error.
std::vector<std::pair<std::int64_t, std::string>> run_until_done(
    keel::Sharding sharding,
    std::function<void(Rank&, TestEngine<half>&, float*, float*)> const& meddle) {
  return on_ranks(3, [&](Rank& rank) {
    float* const weights = rank.hold(std::vector<float>(9000, 1));
    float* const grads = rank.hold(std::vector<float>(9000));
    keel::Parameters<half> params;
    params.add("w", weights, grads, 9000);
    TestEngine<half> engine{
        rank.backend,
        params,
        rank.comm,
        sharding,
        keel::Options{.skip_budget = 4},
        keel::LockedGlobalBatch{.samples = 3, .data = {.size = 15, .epochs = 2}}};
    try {
      while (!engine.done()) {
        meddle(rank, engine, weights, grads);
        engine.begin(engine.micro_batches().at(0), 1).finish(1);
        engine.step_async();
        if (rank.number == 0) static_cast<void>(engine.report());  // As a program that logs does.
      }
    } catch (keel::TrainingError const& error) {
      return std::pair(engine.attempts(), std::string(error.what()));
    }
    return std::pair(engine.attempts(), std::string());
  });
}

/// All ranks ended alike, at `step`. With CUDA's lag, a run that is asked to stop takes one more.
void check_ended(std::vector<std::pair<std::int64_t, std::string>> const& ranks, std::int64_t step,
                 std::initializer_list<std::string_view> parts) {
  for (auto const& rank : ranks) CHECK((rank == ranks[0]));
  CHECK(ranks[0].first - step == (std::same_as<Backend, keel::Cpu> || parts.size() > 0 ? 0 : 1));
  check_mentions(ranks[0].second, parts);
}

TEST_CASE("a run ends with its last epoch") {
  for (auto const& [attempts, error] : run_until_done({}, [](auto&&...) {})) {
    CHECK(attempts == 10);
    CHECK(error.empty());
  }
}

TEST_CASE("all ranks give up at the same step") {
  check_ended(run_until_done({1},
                             [](Rank& rank, auto& /*engine*/, float* /*weights*/, float* grads) {
                               if (rank.number == 1) rank.write(grads + 5, {not_a_number()});
                             }),
              4, {"step 4", "4 skips in a row", "'w' at index 5"});
}

TEST_CASE("a result that only its owner saw ends the run on all ranks") {
  check_ended(run_until_done({1},
                             [](Rank& rank, auto& engine, float* weights, float* /*grads*/) {
                               if (engine.attempts() == 1) rank.write(weights + 8999, {infinity()});
                             }),
              3, {"no finite result", "'w' at index 8999"});
}

TEST_CASE("a periodic digest catches a replica that drifts") {
  check_ended(run_until_done({.digest_every = 4},
                             [](Rank& rank, auto& engine, float* weights, float* /*grads*/) {
                               if (rank.number == 2 && engine.attempts() == 1)
                                 rank.write(weights + 77, {1.5F});
                             }),
              5, {"weights differ", "on rank 2"});
}

TestEngine<half>* signalled_engine = nullptr;

TEST_CASE("a signal to one rank stops all at the same step") {
  std::signal(SIGUSR1, [](int /*signal*/) { signalled_engine->request_stop(); });
  auto const ranks =
      run_until_done({1}, [](Rank& rank, auto& engine, float* /*weights*/, float* /*grads*/) {
        if (rank.number != 1 || engine.attempts() != 2) return;
        signalled_engine = &engine;
        std::raise(SIGUSR1);
      });
  std::signal(SIGUSR1, SIG_DFL);
  check_ended(ranks, 3, {});
  CHECK(ranks[0].second.empty());
}

}  // namespace test
