#include <cmath>
#include <optional>
#include <set>
#include <sstream>

#include <keel/io/checkpoint.hpp>

#include "support/engine.hpp"
#include "support/folder.hpp"
#include "support/low_precision.hpp"

namespace test {

/// Two trained tensors, whose gradients follow from the sample alone.
class LocalRun {
 public:
  static constexpr std::size_t wide = 12301;  ///< More than one bucket, which 3 ranks cannot share.
  static constexpr std::size_t narrow = 70;
  static constexpr keel::AdamW rule{.lr = 0.01, .weight_decay = 0.1};

  std::set<std::int64_t> bad_samples;  ///< Their gradients are infinite.
  float* gain;                         ///< The borrowed weights.
  float* gain_grads;
  TestEngine<half> engine;

  template <keel::ShardingStrategy Strategy>
  LocalRun(Rank& rank, Strategy strategy, keel::LockedGlobalBatch batch = {.samples = 6},
           keel::AnySchedule schedule = {})
      : gain(rank.hold(rank.number == 0 ? part<float>(first_values(), wide, narrow)
                                        : std::vector<float>(narrow))),
        gain_grads(rank.hold(std::vector<float>(narrow))),
        engine{rank.backend, listed(),  rank.comm, rule, small_buckets(strategy),
               batch,        unclipped, schedule},
        rank_(rank) {
    engine.initialize([](keel::TensorInit const& tensor) {
      std::ranges::copy(part<float>(first_values(), 0, tensor.values.size()),
                        tensor.values.begin());
    });
  }

  static std::vector<float> first_values() { return random_values<float>(wide + narrow, 1); }

  static std::vector<half> gradient(std::int64_t sample) {
    return random_values<half>(wide + narrow, static_cast<unsigned>(100 + sample));
  }
  static std::int64_t tokens(std::int64_t sample) { return 1 + sample % 4; }

  void passes() {
    for (keel::MicroBatch const& batch : engine.micro_batches()) {
      std::vector<half> values = gradient(batch.first);
      if (bad_samples.contains(batch.first)) values[5] = infinity();
      auto const pass = engine.begin(batch, tokens(batch.first));
      rank_.write(pass.backward("a").grad<half>("w"), part<half>(values, 0, wide));
      rank_.write(gain_grads, part<float>(values, wide, narrow));
      pass.finish(1 + static_cast<double>(batch.first % 2));
    }
  }

  /// Returns the last step's report.
  keel::StepReport train(int steps) {
    for (int step = 1; step < steps; ++step) {
      passes();
      engine.step_async();
    }
    passes();
    return engine.step();
  }

  [[nodiscard]] std::vector<float> weights() const {
    std::vector<float> all = engine.master("w");
    for (float const value : rank_.read(gain, narrow)) all.push_back(value);
    return all;
  }

 private:
  template <keel::Element To, keel::Element From>
  static std::vector<To> part(std::vector<From> const& all, std::size_t first, std::size_t count) {
    auto const some = std::span(all).subspan(first, count);
    return {some.begin(), some.end()};
  }

  static auto small_buckets(keel::ShardingStrategy auto strategy) {
    strategy.bucket_elements = 1;
    return strategy;
  }

  [[nodiscard]] keel::Parameters<half> listed() const {
    keel::Parameters<half> params;
    params.declare("empty", 0, {.unit = "a"});
    params.declare("w", wide, {.unit = "a"});
    params.declare("frozen", 9, {.frozen = true, .unit = "a"});
    params.add("gain", gain, gain_grads, narrow);
    return params;
  }

  Rank& rank_;
};

/// The same run in double, from the formulas of AdamW, BMUF and DiLoCo alone.
class LocalFormula {
 public:
  using Vector = std::vector<double>;

  std::set<std::int64_t> bad_samples;
  Vector global;  ///< The last meeting's weights.
  double drift = 0;
  double moved = 0;

  LocalFormula(keel::LocalSteps plan, int world) : plan_(plan) {
    for (float const value : LocalRun::first_values()) global.push_back(value);
    smoothed_.resize(global.size());
    set_world(world);
  }

  /// At a meeting, with replicas whose state is the same.
  void set_world(int world) {
    replicas_.resize(static_cast<std::size_t>(world),
                     replicas_.empty() ? Replica{global, smoothed_, smoothed_} : replicas_[0]);
  }

  void step_apart() {
    for (std::size_t rank = 0; rank < replicas_.size(); ++rank) step(rank);
    ++steps_;
  }

  void train(int steps) {
    for (int i = 0; i < steps; ++i) {
      step_apart();
      if (steps_ == plan_.warmup) {
        end_warmup();
      } else if (steps_ > plan_.warmup && steps_ % plan_.every == 0) {
        meet();
      }
    }
  }

  void meet(std::optional<std::size_t> absent = {}) {
    auto const count = static_cast<double>(replicas_.size() - (absent ? 1 : 0));
    double const mu = plan_.momentum;
    drift = moved = 0;
    for (std::size_t i = 0; i < global.size(); ++i) {
      double d = 0;
      for (std::size_t r = 0; r < replicas_.size(); ++r)
        d += r != absent ? (global[i] - replicas_[r].w[i]) / count : 0;
      for (std::size_t r = 0; r < replicas_.size(); ++r)
        drift += r != absent ? std::pow(global[i] - replicas_[r].w[i] - d, 2) / count : 0;
      moved += d * d;
      if (plan_.rule == keel::OuterRule::diloco) {
        smoothed_[i] = mu * smoothed_[i] + d;
        global[i] -= plan_.lr * (d + mu * smoothed_[i]);
      } else if (mu == 0) {
        global[i] -= d;
      } else {
        smoothed_[i] = mu * smoothed_[i] + plan_.lr * d;
        global[i] -= smoothed_[i];
        if (plan_.rule == keel::OuterRule::bmuf_nesterov) global[i] -= mu * smoothed_[i];
      }
    }
    drift = std::sqrt(drift);
    moved = std::sqrt(moved);
    for (Replica& replica : replicas_) replica.w = global;
    if (plan_.average_slots) average_moments();
  }

  void go_back() {
    for (Replica& replica : replicas_) replica.w = global;
  }

  void check(std::vector<float> const& weights) const {
    REQUIRE(weights.size() == global.size());
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < global.size(); ++i)
      wrong += std::abs(weights[i] - global[i]) <= 1e-5 ? 0U : 1U;
    CHECK(wrong == 0);
  }

 private:
  struct Replica {
    Vector w;
    Vector m;
    Vector v;
    double t = 0;
  };

  void step(std::size_t rank) {
    Vector sum(global.size());
    double tokens = 0;
    for (std::size_t j = rank; j < 6; j += replicas_.size()) {
      std::int64_t const sample = 6 * steps_ + static_cast<std::int64_t>(j);
      if (bad_samples.contains(sample)) return;
      auto const weight = static_cast<double>(LocalRun::tokens(sample));
      for (std::size_t i = 0; half const g : LocalRun::gradient(sample))
        sum[i++] += weight * float{g};
      tokens += weight;
    }
    auto& [w, m, v, t] = replicas_[rank];
    keel::AdamW const& adam = LocalRun::rule;
    ++t;
    for (std::size_t i = 0; i < w.size(); ++i) {
      double const g = sum[i] / tokens;
      m[i] = adam.beta1 * m[i] + (1 - adam.beta1) * g;
      v[i] = adam.beta2 * v[i] + (1 - adam.beta2) * g * g;
      w[i] -= adam.lr * (adam.weight_decay * w[i] +
                         m[i] / (1 - std::pow(adam.beta1, t)) /
                             (std::sqrt(v[i] / (1 - std::pow(adam.beta2, t))) + adam.eps));
    }
  }

  void end_warmup() {
    global = replicas_[0].w;
    Vector const zeros(global.size());
    for (Replica& replica : replicas_) {
      replica.w = global;
      if (!plan_.average_slots) replica = {global, zeros, zeros};
    }
    if (plan_.average_slots) average_moments();
  }

  void average_moments() {
    for (Vector Replica::* const moment : {&Replica::m, &Replica::v}) {
      Vector mean(global.size());
      for (Replica const& replica : replicas_) {
        for (std::size_t i = 0; i < mean.size(); ++i)
          mean[i] += (replica.*moment)[i] / static_cast<double>(replicas_.size());
      }
      for (Replica& replica : replicas_) replica.*moment = mean;
    }
  }

  keel::LocalSteps plan_;
  std::vector<Replica> replicas_;
  Vector smoothed_;
  std::int64_t steps_ = 0;
};

struct LocalView {
  std::vector<float> weights;
  keel::StepReport report;

  [[nodiscard]] keel::Meeting meeting() const { return report.meeting.value_or(keel::Meeting{}); }
};

/// All ranks must have the formula's weights, to the same bits.
void check_replicas(std::vector<LocalView> const& ranks, LocalFormula const& formula) {
  formula.check(ranks[0].weights);
  for (LocalView const& rank : ranks) {
    CHECK(same_bits(rank.weights, ranks[0].weights));
    CHECK(to_string(rank.meeting()) == to_string(ranks[0].meeting()));
    check_near(rank.meeting().drift, formula.drift, 1e-4);
    check_near(rank.meeting().moved, formula.moved, 1e-4);
  }
}

/// The report in the `TrainingError` that `action` throws; one of no step if it throws none.
template <std::invocable Action>
keel::StepReport failure_of(Action action) {
  try {
    action();
  } catch (keel::TrainingError const& error) {
    return error.report();
  }
  return {};
}

TEST_CASE("local steps follow the formulas of BMUF and DiLoCo") {
  using keel::LocalSteps, keel::OuterRule;
  for (LocalSteps const& plan :
       {LocalSteps{.every = 2}, LocalSteps::diloco(2), LocalSteps::bmuf(2, 0),
        LocalSteps::bmuf(2, 3), LocalSteps{.every = 3, .rule = OuterRule::bmuf, .lr = 0.5},
        LocalSteps{2, OuterRule::bmuf_nesterov, 0.8, 0.5, 1, true}}) {
    INFO(plan.describe());
    auto const ranks = on_ranks(3, [&](Rank& rank) {
      LocalRun run(rank, plan);
      keel::StepReport const report = run.train(6);
      std::vector<float> lent;
      run.engine.evaluate(1, [&](std::int64_t /*batch*/, keel::Pass& pass) {
        lent = rank.read(pass.forward("a").weights<half>("w"), LocalRun::wide);
        return keel::BatchLoss{1, 1};
      });
      std::vector<float> const weights = run.weights();
      for (std::size_t i = 0; i < lent.size(); ++i)
        if (lent[i] != half(weights[i])) throw std::logic_error("the model sees other weights");
      return LocalView{weights, report};
    });
    LocalFormula formula(plan, 3);
    formula.train(6);
    check_replicas(ranks, formula);
    CHECK(formula.drift > 0.1);
  }
}

TEST_CASE("a warm-up ends with the first finite replica, whose batch is all that counts") {
  auto const ranks = on_ranks(3, [](Rank& rank) {
    LocalRun run(rank, keel::LocalSteps::bmuf(1, 9));
    run.train(2);
    if (rank.number == 0) rank.write(run.gain, {not_a_number()});
    std::vector<float> const apart = run.weights();
    run.engine.meet();
    return std::pair(apart, LocalView{run.weights(), run.engine.report()});
  });
  for (auto const& [apart, met] : ranks) {
    CHECK(met.meeting().steps == 2);
    CHECK(met.meeting().global_batch() == 2);
    CHECK(met.report.total_samples == 12);
    for (std::size_t i = 0; i < apart.size(); i += 97)
      check_near(met.weights[i], ranks[1].first[i], 0, 1e-7);
  }
}

TEST_CASE("a lone rank never syncs under BMUF, but takes DiLoCo's outer step") {
  auto const alone = [](auto strategy) {
    return on_ranks(1, [&](Rank& rank) {
      LocalRun run(rank, strategy);
      run.train(4);
      return run.weights();
    })[0];
  };
  CHECK(same_bits(alone(keel::LocalSteps::bmuf(2, 1)), alone(keel::Sharding{})));
  LocalFormula formula(keel::LocalSteps::diloco(2), 1);
  formula.train(4);
  formula.check(alone(keel::LocalSteps::diloco(2)));
}

TEST_CASE("local steps send one part in H of the synchronous bytes") {
  auto const sent = [](auto strategy) {
    return on_ranks(2, [&](Rank& rank) {
      LocalRun run(rank, strategy);
      rank.comm.notes->calls.clear();
      run.train(8);
      // What each of two ranks sends the other.
      std::istringstream calls(rank.comm.notes->calls);
      double bytes = 0;
      for (std::string call; calls >> call;) {
        bool const floats = call.starts_with("reduce_scatter") || call.starts_with("all_reduce");
        bytes += std::stod(call.substr(call.find(':') + 1)) * (floats ? 4 : 1);
      }
      return bytes;
    })[0];
  };
  double const gradients = 4 * (LocalRun::wide + LocalRun::narrow);
  double const synchronous = sent(keel::Sharding{});
  CHECK(synchronous >= 8 * gradients);
  for (std::int64_t const every : {1, 4, 8}) {
    double const local = sent(keel::LocalSteps::diloco(every)) * static_cast<double>(every);
    CHECK(local <= synchronous);
    check_near(local, 8 * gradients, 0.005);
  }
  CHECK(sent(keel::LocalSteps::diloco(9)) == 0);
}

TEST_CASE("a rank that skips still meets the others, and the true batch is reported") {
  keel::LocalSteps const plan = keel::LocalSteps::diloco(2);
  // Rank 1 skips the step that ends in the meeting, and rank 2 both.
  std::set<std::int64_t> const bad{10, 2, 8};
  auto const ranks = on_ranks(3, [&](Rank& rank) {
    LocalRun run(rank, plan);
    run.bad_samples = bad;
    keel::StepReport const report = run.train(2);
    return LocalView{run.weights(), report};
  });
  LocalFormula formula(plan, 3);
  formula.bad_samples = bad;
  formula.train(2);
  check_replicas(ranks, formula);

  double tokens = 0;
  double losses = 0;
  for (std::int64_t const sample : {0, 3, 6, 9, 1, 4}) {
    tokens += static_cast<double>(LocalRun::tokens(sample));
    losses += static_cast<double>(LocalRun::tokens(sample) * (1 + sample % 2));
  }
  keel::Meeting const meeting = ranks[0].meeting();
  CHECK(meeting.step == 2);
  CHECK(meeting.skips == 3);
  CHECK(meeting.global_batch() == 3);
  CHECK(static_cast<double>(meeting.tokens) == tokens);
  check_near(meeting.loss, losses / tokens, 1e-12);
  for (LocalView const& rank : ranks) {
    CHECK(rank.report.samples == 2);
    CHECK(rank.report.missing_samples == 0);
    CHECK(rank.report.total_samples == 6);
    CHECK(rank.report.total_tokens == meeting.tokens);
  }
  CHECK(ranks[0].report.applied());
  CHECK(ranks[1].report.cause == keel::Cause::non_finite_gradient);
  CHECK(ranks[1].report.rank == 1);
  CHECK(ranks[1].report.suspect_samples == std::vector<std::int64_t>{10});
  check_mentions(to_string(ranks[1].report), {"met after step 2", "global batch of 3", "3 skip"});
}

TEST_CASE("a replica that is not finite is left out of the mean, and takes the result") {
  keel::LocalSteps const plan = keel::LocalSteps::bmuf(4, 0);
  auto const ranks = on_ranks(3, [&](Rank& rank) {
    LocalRun run(rank, plan);
    run.train(2);
    if (rank.number == 0) rank.write(run.gain + 7, {not_a_number()});
    run.engine.meet();
    if (run.engine.warnings().size() != 1) throw std::logic_error("no warning");
    return LocalView{run.weights(), run.engine.report()};
  });
  LocalFormula formula(plan, 3);
  formula.train(2);
  formula.meet(0);
  check_replicas(ranks, formula);
  CHECK(ranks[2].meeting().left_out == std::vector{0});
  CHECK(ranks[2].meeting().global_batch() == 4);
  check_mentions(to_string(ranks[2].meeting()), {"not finite: rank 0"});
}

TEST_CASE("a rank's fatal verdict is raised on all at the next meeting, and can be cleared") {
  keel::LocalSteps const plan = keel::LocalSteps::diloco(4);
  auto const ranks = on_ranks(3, [&](Rank& rank) {
    LocalRun run(rank, plan);
    if (rank.number == 1) rank.write(run.gain + 7, {infinity()});
    run.train(3);
    keel::StepReport const failure = failure_of([&] { run.train(1); });
    LocalView const failed{run.weights(), failure};
    run.engine.clear_error();
    return std::pair(failed, run.train(4));
  });
  LocalFormula formula(plan, 3);
  for (int step = 0; step < 4; ++step) formula.step_apart();
  formula.meet(1);
  check_replicas({ranks[0].first, ranks[1].first, ranks[2].first}, formula);
  for (auto const& [failed, later] : ranks) {
    CHECK(failed.report.fatal);
    CHECK(failed.report.cause == keel::Cause::non_finite_update);
    CHECK(failed.report.rank == 1);
    CHECK(failed.report.tensor == "gain");
    CHECK(failed.report.index == 7);
    CHECK(later.applied());
    CHECK(later.attempts == 8);
    CHECK(later.updates + later.skips == 8);
    CHECK(later.meeting.value_or(keel::Meeting{}).global_batch() == 6);
  }
}

TEST_CASE("a meeting with no finite result is undone on every rank") {
  for (bool const overflows : {true, false}) {
    keel::LocalSteps plan = keel::LocalSteps::diloco(2);
    plan.lr = 2;
    auto const ranks = on_ranks(2, [&](Rank& rank) {
      LocalRun run(rank, plan);
      run.train(2);
      std::vector<float> const before = run.weights();
      run.train(1);
      if (rank.number == 1 || !overflows)
        rank.write(run.gain + 69, {overflows ? 3e38F : not_a_number()});
      keel::StepReport const failure = failure_of([&] { run.engine.meet(); });
      bool const restored = same_bits(run.weights(), before);
      run.engine.clear_error();
      keel::StepReport const later = run.train(1);
      return std::tuple(failure, restored, LocalView{run.weights(), later});
    });
    // The momentum must be as the first meeting left it.
    LocalFormula formula(plan, 2);
    formula.train(2);
    formula.step_apart();
    formula.go_back();
    formula.train(1);
    check_replicas({std::get<2>(ranks[0]), std::get<2>(ranks[1])}, formula);
    for (auto const& [failure, restored, later] : ranks) {
      CHECK(failure.cause ==
            (overflows ? keel::Cause::non_finite_update : keel::Cause::corrupt_weights));
      CHECK(failure.tensor == "gain");
      CHECK(failure.index == 69);
      check_mentions(to_string(failure), {"the last meeting's weights again"});
      CHECK(restored);
    }
  }
}

TEST_CASE("a stop request, and the end of the data, end local steps at a meeting") {
  // The 13th sample is an update of its own, in which rank 1 is idle.
  for (bool const stops : {true, false}) {
    auto const ranks = on_ranks(2, [&](Rank& rank) {
      LocalRun run(rank, keel::LocalSteps::diloco(4),
                   {.samples = 6, .data = {.size = 13, .epochs = stops ? 0 : 1}});
      if (stops && rank.number == 1) run.engine.request_stop();
      while (!run.engine.done()) {
        run.passes();
        run.engine.step_async();
      }
      return std::tuple(run.engine.report(), run.engine.at_meeting(), run.engine.digest());
    });
    for (auto const& [report, at_meeting, digest] : ranks) {
      CHECK(report.attempts == (stops ? 4 : 3));
      CHECK(report.stop == stops);
      CHECK(report.total_samples == (stops ? 19 : 13));
      CHECK(at_meeting);
      CHECK(digest == std::get<2>(ranks[0]));
    }
  }
}

TEST_CASE("outer momentum does not move a tensor that takes no part") {
  auto const ranks = on_ranks(2, [](Rank& rank) {
    LocalRun run(rank, keel::LocalSteps::diloco(1));
    run.train(1);
    run.engine.set_has_gradient("gain", false);
    std::vector<std::vector<float>> seen{run.engine.master("gain"), run.engine.master("w")};
    run.train(1);
    return std::pair(seen[0] == run.engine.master("gain"), seen[1] == run.engine.master("w"));
  });
  CHECK(ranks[1] == std::pair(true, false));
}

TEST_CASE("local steps resume at a meeting, with their momentum, on any number of ranks") {
  keel::LocalSteps plan = keel::LocalSteps::diloco(2);
  plan.average_slots = true;  // So that no rank has state of its own.
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  auto const unbroken = on_ranks(3, [&](Rank& rank) {
    LocalRun run(rank, plan);
    run.train(2);
    checkpoints.save(run.engine);
    run.train(2);
    return run.weights();
  })[0];
  for (int const world : {3, 2}) {
    auto const ranks = on_ranks(world, [&](Rank& rank) {
      LocalRun run(rank, plan);
      static_cast<void>(checkpoints.resume(run.engine));
      keel::StepReport const report = run.train(2);
      return LocalView{run.weights(), report};
    });
    LocalFormula formula(plan, 3);
    formula.train(2);
    formula.set_world(world);
    formula.train(2);
    check_replicas(ranks, formula);
    CHECK(same_bits(ranks[0].weights, unbroken) == (world == 3));
  }

  auto const errors = errors_on_ranks(2, [&](Rank& rank) {
    LocalRun run(rank, plan);
    run.train(1);
    checkpoints.save(run.engine);
  });
  check_mentions(errors[1], {"needs a meeting", "1 local step(s)", "meet()"});
}

TEST_CASE("a checkpoint of local steps takes each element's slots from one of the ranks") {
  using Slots = std::vector<std::vector<float>>;
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  auto const slots_after = [&](int world, std::int64_t total) {
    return on_ranks(world, [&](Rank& rank) {
      LocalRun run(rank, keel::LocalSteps::bmuf(2, 0));
      TestEngine<half>& engine = run.engine;
      static_cast<void>(checkpoints.resume(engine));
      auto const run_passes = [&] { run.passes(); };
      auto const print = [](std::string const& /*line*/) {};
      // [loop]
      while (engine.attempts() < total && !engine.done()) {
        run_passes();
        engine.step_async();
        if (!engine.at_meeting()) continue;
        print(to_string(engine.meet()));  // The ranks have just met, so this only reports.
        checkpoints.save(engine);
      }
      engine.meet();  // The last step need not have been due for a meeting.
      checkpoints.save(engine);
      // [end]
      return Slots{engine.slot("w", 0), engine.slot("w", 1), run.weights()};
    });
  };
  std::vector<Slots> const saved = slots_after(2, 3);
  std::vector<Slots> const loaded = slots_after(3, 0);
  CHECK((loaded[1] == loaded[0] && loaded[2] == loaded[0]));
  CHECK(same_bits(loaded[0][2], saved[0][2]));
  std::size_t from[2] = {};
  for (std::size_t rank = 0; rank < 2; ++rank) {
    for (std::size_t i = 0; i < LocalRun::wide; ++i)
      if (loaded[0][0][i] == saved[rank][0][i] && loaded[0][1][i] == saved[rank][1][i])
        ++from[rank];
  }
  CHECK(from[0] + from[1] == LocalRun::wide);
  CHECK(std::min(from[0], from[1]) > LocalRun::wide / 3);
}

TEST_CASE("the rule's slots pass between synchronous runs and local steps") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  auto const kept = on_ranks(1, [&](Rank& rank) {
    LocalRun plain(rank, keel::Sharding{});
    LocalRun local(rank, keel::LocalSteps::diloco(2));
    std::vector<bool> same;
    for (auto const& [from, to] : {std::pair{&plain, &local}, std::pair{&local, &plain}}) {
      from->train(2);
      checkpoints.save(from->engine);
      static_cast<void>(checkpoints.resume(to->engine));
      same.push_back(to->engine.slot("w", 1) == from->engine.slot("w", 1));
    }
    return same;
  })[0];
  CHECK(kept == std::vector{true, true});
}

TEST_CASE("replicas with 8-bit state and fp8 copies leave a meeting with the same bytes") {
  auto const ranks = on_ranks(2, [](Rank& rank) {
    keel::Parameters<bfloat16> params;
    auto const w = params.declare("w", 4192, {.fp8 = keel::Fp8Copy::per_tensor});
    TestEngine<bfloat16, keel::Int8State, keel::Fp8, keel::Recovery> engine{
        rank.backend, params, rank.comm, keel::AdamW{.lr = 0.1}, keel::LocalSteps{.every = 9},
        no_recovery};
    engine.initialize([](keel::TensorInit const& tensor) { std::ranges::fill(tensor.values, 1); });
    std::vector<std::vector<float>> seen;
    std::vector<CopyBytes> copies;
    auto const look = [&] {
      seen.push_back(engine.master("w"));
      engine.evaluate(1, [&](std::int64_t /*batch*/, keel::Pass& pass) {
        copies.push_back(CopyBytes::read(rank.device(), pass.fp8_weights(w), 4192));
        return keel::BatchLoss{1, 1};
      });
    };
    {
      auto const pass = engine.begin(engine.micro_batches().at(0), 1);
      rank.write(pass.grad(w), random_values<bfloat16>(4192, static_cast<unsigned>(rank.number)));
      pass.finish(1);
    }
    engine.step();
    look();
    engine.meet();
    look();
    return std::pair(seen, copies);
  });
  CHECK(!(ranks[0].second[0] == ranks[1].second[0]));
  CHECK((ranks[0].second[1] == ranks[1].second[1]));
  CHECK(same_bits(ranks[0].first[1], ranks[1].first[1]));
  double worst = 0;
  for (std::size_t i = 0; i < 4192; ++i) {
    double const mean = (double{ranks[0].first[0][i]} + ranks[1].first[0][i]) / 2;
    worst = std::max(worst, std::abs(ranks[0].first[1][i] - mean));
  }
  CHECK(worst < 2e-7);
}

TEST_CASE("what local steps cannot do is refused on every rank") {
  auto const refused = [](std::function<void(Rank&)> const& work,
                          std::initializer_list<std::string_view> parts) {
    for (std::string const& error : errors_on_ranks(2, work)) check_mentions(error, parts);
  };
  refused([](Rank& rank) { LocalRun(rank, keel::LocalSteps{.every = 0}); },
          {"LocalSteps.every", "is 0"});
  refused([](Rank& rank) { LocalRun(rank, keel::LocalSteps{.momentum = 1}); },
          {"LocalSteps.momentum", "is 1"});
  refused([](Rank& rank) { LocalRun(rank, keel::LocalSteps{.every = 1 + rank.number}); },
          {"the ranks differ", "LocalSteps.every"});
  refused([](Rank& rank) { LocalRun(rank, keel::LocalSteps{}, {.samples = 1}); },
          {"a micro-batch for each of the 2 ranks"});
  refused([](Rank& rank) { LocalRun(rank, keel::Sharding{}).engine.meet(); },
          {"needs the strategy keel::LocalSteps"});
  refused(
      [](Rank& rank) {
        LocalRun run(rank, keel::LocalSteps{});
        run.train(1);
        run.engine.refresh_masters();
      },
      {"refresh_masters needs a meeting"});

  keel::Parameters<bfloat16> params;
  params.declare("w", 1);
  refused(
      [&](Rank& rank) {
        TestEngine<bfloat16, keel::Int8State, keel::Fp8, keel::Recovery>(
            rank.backend, params, rank.comm, keel::LocalSteps{});
      },
      {"cannot have a recovery policy"});
  check_refused(
      [&] {
        return keel::engine_memory(params, 2, 0, keel::LocalSteps{.average_slots = true},
                                   keel::Int8State{});
      },
      {"average_slots needs fp32 slots", "int8"});
}

TEST_CASE("ranks that start a decay at different counts of tokens take the earliest at a meeting") {
  auto const starts = on_ranks(3, [](Rank& rank) {
    LocalRun run(rank, keel::LocalSteps{.every = 4}, {.samples = 4},
                 keel::Counted{keel::ScheduleUnit::tokens, keel::WarmupStableDecay{.decay = 500}});
    run.train(1);
    if (rank.number < 2) run.engine.start_decay();
    std::int64_t const own = run.train(1).decay_start;
    return std::pair(own, run.train(3).decay_start);
  });
  CHECK(starts[0].first > starts[1].first);
  CHECK(starts[2].first == -1);
  for (auto const& rank : starts) CHECK(rank.second == starts[1].first);
}

}  // namespace test
