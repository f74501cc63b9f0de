#include <functional>
#include <optional>

#include <keel/io/checkpoint.hpp>

#include "support/engine.hpp"
#include "support/folder.hpp"
#include "support/graph.cuh"

namespace test {

/// A model whose every input lies in device memory, so that one graph serves all its updates.
class GraphRun {
 public:
  TestEngine<half> engine;
  std::int64_t overflow_at = 4;  ///< The step, from 0, with an infinite input.

  GraphRun(Rank& rank, keel::Sharding sharding)
      : engine{rank.backend,
               declared(),
               rank.comm,
               keel::AdamW{.lr = 0.01},
               keel::DynamicScale{.initial = 8, .window = 3},
               keel::LinearDecay{.warmup = 2, .total = 40},
               sharding,
               keel::LockedGlobalBatch{.samples = 4, .micro = 2, .data = {.size = 23}}},
        rank_(rank),
        inputs_(rank.hold(std::vector<float>(2 * size))),
        scratch_(rank.hold(std::vector<float>(size))),
        numbers_(rank.hold(std::vector<float>(4))) {
    engine.initialize([](keel::TensorInit const& tensor) {
      std::ranges::copy(random_values<float>(tensor.values.size(), tensor.name[0]),
                        tensor.values.begin());
    });
  }

  /// Copies the coming update's samples, tokens and losses to where the passes read them.
  void feed(std::optional<float> tokens = {}) const {
    for (keel::MicroBatch const& batch : engine.micro_batches()) {
      std::vector<float> input = random_values<float>(size, static_cast<unsigned>(batch.first));
      if (engine.attempts() == overflow_at && batch.index == 1) input[77] = infinity();
      rank_.write(inputs_ + batch.index * size, input);
      rank_.write(numbers_ + 2 * batch.index,
                  {tokens.value_or(tokens_of(batch)), static_cast<float>(batch.first % 7)});
    }
  }

  /// Each unit's gradient is the input, plus the weights of all units so far.
  void passes(bool by_pointer) {
    for (keel::MicroBatch const& batch : engine.micro_batches()) {
      float const* const numbers = numbers_ + 2 * batch.index;
      auto const pass =
          by_pointer ? engine.begin(batch, numbers) : engine.begin(batch, tokens_of(batch));
      rank_.device().copy(scratch_, inputs_ + batch.index * size, size * sizeof(float));
      for (char const* unit : {"a", "b", "c"})
        keel::accumulate(rank_.backend, scratch_, pass.forward(unit).weights<half>(unit), size);
      for (char const* unit : {"c", "b", "a"}) {
        if (unit[0] == 'b' && batch.count == 1) continue;
        auto const scope = pass.backward(unit);
        keel::accumulate(rank_.backend, scratch_, scope.weights<half>(unit), size, 0.5);
        keel::cast(rank_.backend, scope.grad<half>(unit), scratch_, size);
      }
      pass.finish(numbers + 1);
    }
  }

  void capturing(std::function<void()> const& record) {
    graph_ = Graph(rank_.backend.stream, record, cudaStreamCaptureModeThreadLocal);
  }

  void capture() {
    capturing([&] { update = engine.capture([&] { passes(true); }); });
  }

  [[nodiscard]] auto launch() const {
    return [this] { return graph_->launch(); };
  }

  /// From the graph wherever that fits. Returns a line for each step that it has waited for.
  std::string train(int steps) {
    std::string lines;
    for (int step = 0; step < steps; ++step) {
      feed();
      if (engine.attempts() == 7) engine.set_lr(0.02);
      if (engine.can_replay(update)) {
        engine.replay_async(update, launch());
        ++replays;
      } else {
        passes(false);
        engine.step_async();
      }
      if (engine.attempts() % 3 == 0) continue;
      keel::StepReport const report = engine.report();
      lines += keel::detail::concat(to_string(report), "; at ", report.position, " with ",
                                    report.tokens, ", next ", engine.window().first, "\n");
    }
    return lines;
  }

  [[nodiscard]] std::vector<std::vector<float>> state() const {
    std::vector<std::vector<float>> arrays;
    for (char const* name : {"a", "b", "c"})
      arrays.insert(arrays.end(),
                    {engine.master(name), engine.slot(name, 0), engine.slot(name, 1)});
    return arrays;
  }

  keel::CapturedUpdate update;
  int replays = 0;

 private:
  static constexpr std::int64_t size = 4200;

  static float tokens_of(keel::MicroBatch const& batch) {
    return static_cast<float>(batch.first % 5 + 1);
  }

  static keel::Parameters<half> declared() {
    keel::Parameters<half> params;
    for (char const* name : {"a", "b", "c"}) params.declare(name, size, {.unit = name});
    return params;
  }

  Rank& rank_;
  float* inputs_;
  float* scratch_;
  float* numbers_;
  std::optional<Graph> graph_;
};

/// The message of what `action` throws.
inline std::string thrown_by(std::function<void()> const& action) {
  try {
    action();
  } catch (std::exception const& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

TEST_CASE("a captured update replays as eager ones run") {
  for (int const stage : {0, 3}) {
    // Every sixth update ends an epoch, and is too short for the graph.
    auto const run_from = [&](int captured_at) {
      return on_ranks(1, [&](Rank& rank) {
        GraphRun run(rank, {.stage = stage, .digest_every = 2});
        std::string lines = run.train(captured_at);
        if (captured_at < 14) run.capture();
        lines += run.train(14 - captured_at);
        return std::tuple(lines, run.state(), run.replays);
      })[0];
    };
    auto const [lines, state, none] = run_from(14);
    check_mentions(lines, {"step 5 skipped", "micro-batch 1, sample(s) 18 19", "step 14 applied"});
    CHECK(none == 0);
    for (int const captured_at : {0, 3}) {
      auto const [replayed_lines, replayed_state, replays] = run_from(captured_at);
      CHECK(replayed_lines == lines);
      CHECK((replayed_state == state));
      CHECK(replays == 12 - captured_at);
    }
  }
}

TEST_CASE("the manual's loop gives the eager bits, and a stray launch is noticed") {
  auto const [replayed, eager, warnings] = on_ranks(1, [](Rank& rank) {
    GraphRun run(rank, {});
    TestEngine<half>& engine = run.engine;
    cudaStream_t const stream = rank.backend.stream;
    auto const check = [](cudaError_t code) { keel::detail::check_cuda(code, "a graph's call"); };
    auto const run_passes = [&] { run.passes(true); };
    auto const copy_inputs = [&](std::vector<keel::MicroBatch> const& /*batches*/) { run.feed(); };
    std::int64_t const total = 7;
    // [graph]
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t ready = nullptr;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    keel::CapturedUpdate const update = engine.capture(run_passes);
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiateWithFlags(&ready, graph, 0));

    while (engine.attempts() < total && !engine.done()) {
      copy_inputs(engine.micro_batches());
      if (engine.can_replay(update)) {
        engine.replay_async(update, [&] { return cudaGraphLaunch(ready, stream); });
      } else {
        run_passes();
        engine.step_async();
      }
    }
    // [end]
    GraphRun plain(rank, {});
    plain.train(7);
    auto const state = run.state();

    // The host cannot see a launch that it is not told of, until that step's verdict comes.
    check(cudaGraphLaunch(ready, stream));
    run.train(2);
    check(cudaGraphExecDestroy(ready));
    check(cudaGraphDestroy(graph));
    return std::tuple(state, plain.state(), engine.warnings());
  })[0];
  CHECK((replayed == eager));
  REQUIRE(warnings.size() == 1);
  check_mentions(warnings[0], {"launched outside replay"});
}

TEST_CASE("a graph goes on through a save and a load") {
  Folder const folder;
  auto const [first, again] = on_ranks(1, [&](Rank& rank) {
    keel::Checkpoints const checkpoints(folder.path());
    GraphRun run(rank, {});
    run.capture();
    run.train(2);
    checkpoints.save(run.engine);
    auto const three_more = [&] {
      std::string const lines = run.train(3);
      return std::pair(lines, run.state());
    };
    auto const unbroken = three_more();
    static_cast<void>(checkpoints.resume(run.engine));
    return std::pair(unbroken, run.replays == 5 ? three_more() : decltype(three_more()){});
  })[0];
  CHECK(first.first == again.first);
  CHECK((first.second == again.second));
}

TEST_CASE("replays stop, fail and recover as eager updates do") {
  auto const seen = [](bool captured) {
    return on_ranks(1, [&](Rank& rank) {
      GraphRun run(rank, {});
      if (captured) run.capture();
      run.train(1);
      run.engine.set_lr(rank.hold(std::vector{-1.0F}));
      std::string text = thrown_by([&] { run.train(4); });
      text += keel::detail::concat(" after ", run.engine.attempts(), " at ",
                                   run.engine.window().first, "\n");
      run.engine.set_lr(0.01);
      run.engine.clear_error();
      run.engine.request_stop();
      while (!run.engine.done()) text += run.train(1);
      return std::pair(text, run.state());
    })[0];
  };
  auto const [eager, replayed] = std::pair(seen(false), seen(true));
  check_mentions(eager.first, {"the learning rate is -", "after 2 at 8"});
  CHECK(replayed.first == eager.first);
  CHECK((replayed.second == eager.second));
}

TEST_CASE("tokens that are out of range in device memory abandon their update") {
  auto const reports = on_ranks(1, [](Rank& rank) {
    GraphRun run(rank, {});
    run.capture();
    std::vector<keel::StepReport> all;
    for (float const tokens : {-1.0F, not_a_number(), 0.0F, 3.0F}) {
      run.feed(tokens);
      all.push_back(run.engine.replay(run.update, run.launch()));
    }
    return all;
  })[0];
  CHECK(reports[0].cause == keel::Cause::abandoned);
  CHECK(reports[1].cause == keel::Cause::abandoned);
  CHECK(reports[2].cause == keel::Cause::empty_batch);
  CHECK(reports[3].applied());
  CHECK(reports[3].tokens == 6);
}

TEST_CASE("what a graph cannot hold is refused, and the engine goes on") {
  for (std::string const& error :
       errors_on_ranks(2, [](Rank& rank) { GraphRun(rank, {}).capture(); }))
    check_mentions(error, {"cannot be captured", "on 2 ranks"});
  check_mentions(errors_on_ranks(1, [](Rank& r) { GraphRun(r, {.offload = true}).capture(); })[0],
                 {"cannot be captured", "under offload"});
  check_mentions(errors_on_ranks(1,
                                 [](Rank& rank) {
                                   keel::Parameters<half> params;
                                   params.declare("w", 1);
                                   TestEngine<half, keel::Probing, keel::Recovery> engine{
                                       rank.backend, params, rank.comm};
                                   static_cast<void>(engine.capture([] {}));
                                 })[0],
                 {"cannot be captured", "recovery policy"});

  auto const [errors, after, untouched] = on_ranks(1, [](Rank& rank) {
    GraphRun run(rank, {});
    TestEngine<half>& engine = run.engine;
    auto const captured = [&](std::function<void()> const& passes) {
      return thrown_by([&] { run.capturing([&] { run.update = engine.capture(passes); }); });
    };
    auto const replayed = [&] {
      return thrown_by([&] { engine.replay(run.update, run.launch()); });
    };
    std::vector<std::string> all{
        thrown_by([&] { run.update = engine.capture([] {}); }),
        thrown_by([&] { run.capturing([&] { run.passes(true); }); }),
        thrown_by([&] { run.capturing([&] { engine.step_async(); }); }),
        captured([&] {
          run.passes(true);
          engine.step_async();
        }),
        captured([&] { static_cast<void>(engine.begin(engine.micro_batches().at(0), 1)); }),
        replayed()};
    run.capture();
    all.push_back(thrown_by([&] { engine.replay(run.update, [] { return cudaErrorUnknown; }); }));
    engine.set_has_gradient("a", false);
    all.push_back(replayed());
    engine.set_has_gradient("a", true);
    run.train(5);
    all.push_back(replayed());
    engine.track_norms();
    all.push_back(replayed());

    GraphRun eager(rank, {});
    eager.train(5);
    return std::tuple(all, run.state(), eager.state());
  })[0];
  for (std::size_t i = 0; char const* const part :
                          {"is not being captured", "begin cannot be captured",
                           "step cannot be captured", "adds the step itself", "left unfinished",
                           "not this engine's", "launch returned 999", "set_has_gradient",
                           "have 2 + 2 samples, but the coming update's have 2 + 1", "track_norms"})
    check_mentions(errors.at(i++), {part});
  CHECK((after == untouched));
}

}  // namespace test
