#include <random>

#include <keel/io/edit_weights.hpp>

#include "io/checkpoint/support.hpp"
#include "support/program.hpp"

namespace test {
namespace {

/// One of an engine's public calls, with a number for it to use.
struct Call {
  enum class Kind : std::uint8_t {
    step,
    overflow,
    abandon,
    short_step,
    evaluate,
    hold,
    release,
    edit,
    track_norms,
    set_lr,
    set_group,
    set_probes,
    count
  };

  Kind kind;
  unsigned number;

  void operator()(ProgramRun& run) const {
    auto& engine = run.engine;
    char const* const name = number % 2 == 0 ? "body" : "gain";
    double const rate = 0.001 * (1 + number % 8);
    switch (kind) {
      case Kind::overflow:
        run.step(INFINITY);
        break;
      case Kind::abandon:
        engine.abandon_update();
        engine.step();
        break;
      case Kind::short_step:
        engine.step();
        break;
      case Kind::evaluate:
        engine.evaluate(1, [](std::int64_t, keel::Pass&) { return keel::BatchLoss{1, 1}; });
        break;
      case Kind::hold:
      case Kind::release:
        engine.set_has_gradient(name, kind == Kind::release);
        break;
      case Kind::edit:
        keel::edit_weights(engine, name,
                           [](keel::TensorInit const& tensor) { tensor.values[3] = 0; });
        break;
      case Kind::track_norms:
        engine.track_norms(number % 2 == 0);
        break;
      case Kind::set_lr:
        engine.set_lr(rate);
        break;
      case Kind::set_group:
        engine.set_group("body", keel::AdamW{.lr = rate});
        break;
      case Kind::set_probes:
        engine.probes().set_active(false);
        break;
      default:
        run.step();
    }
  }

  /// What the note on a call says, if a resume leaves it to the program to make that call again.
  [[nodiscard]] std::string_view setting() const {
    if (kind == Kind::set_lr) return "set_lr's rate was";
    if (kind == Kind::set_group) return "group 'body': AdamW.lr was";
    return kind == Kind::set_probes ? "Probing.active was 0" : "";
  }
};

/// What a resume says after `before` has saved two steps.
std::string notes_after(
    Program const& before, Program const& after, keel::LoadOptions const& options = {},
    std::function<void(ProgramRun&)> const& prepare = [](ProgramRun&) {}) {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  return on_ranks(1, [&](Rank& rank) {
    checkpoints.save(ProgramRun(rank, before).initialize().train(2).engine);
    ProgramRun run(rank, after);
    prepare(run);
    try {
      return joined(checkpoints.resume(run.engine, options).notes);
    } catch (std::invalid_argument const& error) {
      return std::string("refused: ") + error.what();
    }
  })[0];
}

/// It has padding, and no describe().
struct QuietBatch {
  bool unused = false;
  std::int64_t samples = 2;
  keel::Dataset data = {};

  [[nodiscard]] std::int64_t window_size(std::int64_t, std::int64_t, int) const { return samples; }
  [[nodiscard]] static std::int64_t micro_size(std::int64_t, std::int64_t) { return 1; }
};

struct ListedBatch : QuietBatch {
  std::vector<int> sizes;
};

}  // namespace

TEST_CASE("any calls, cut by a save and a resume, give the unbroken run or a note on what differs",
          "[cuts]") {
  char const* const asked = std::getenv("KEEL_CUTS");
  unsigned const runs = asked != nullptr ? static_cast<unsigned>(std::stoul(asked)) : 10;
  std::vector<std::int32_t> lengths(50);
  for (std::size_t i = 0; i < lengths.size(); ++i)
    lengths[i] = static_cast<std::int32_t>(1 + i % 4);
  unsigned compared = 0;
  for (unsigned seed = 0; seed < runs; ++seed) {
    INFO("seed " << seed);
    std::mt19937 random(seed);
    auto const below = [&](unsigned limit) { return static_cast<unsigned>(random() % limit); };
    std::vector<Call> calls(12);
    for (Call& call : calls)
      call = {static_cast<Call::Kind>(
                  below(3) == 0 ? 0 : below(static_cast<unsigned>(Call::Kind::count))),
              below(16)};
    calls.push_back({Call::Kind::step, 0});
    std::span<Call const> const early(calls.data(), 1 + below(12));
    Program program;
    program.tensors[0].shape = 130;
    if (seed % 2 == 1) program.recovery.retry = {.tries = 2};
    Program other = program;
    other.sharding.stage = static_cast<int>(below(4));
    if (seed % 3 == 0) {  // It looks its samples up by the seed, which the checkpoint brings.
      keel::TokenBudget budget{6, 4, lengths, false, {.size = 50, .shuffle = true, .seed = 5}};
      program.batch = budget;
      budget.data.seed = 6;
      other.batch = budget;
    }

    Folder const folder;
    keel::Checkpoints const checkpoints(folder.path());
    auto const unbroken = on_ranks(1, [&](Rank& rank) {
      ProgramRun run(rank, program);
      run.initialize();
      for (Call const& call : calls) {
        call(run);
        if (&call == &early.back()) checkpoints.save(run.engine);
      }
      return run.state();
    })[0];
    auto const [notes, resumed] = on_ranks(1 + static_cast<int>(below(2)), [&](Rank& rank) {
      ProgramRun run(rank, other);
      std::string const text = joined(checkpoints.resume(run.engine).notes);
      for (Call const& call : early)
        if (!call.setting().empty()) call(run);
      for (Call const& call : std::span(calls).subspan(early.size())) call(run);
      return std::pair(text, run.state());
    })[0];
    for (Call const& call : early)
      if (!call.setting().empty()) check_mentions(notes, {call.setting()});
    if (notes.find("being retried") != std::string::npos) continue;
    CHECK((resumed == unbroken));
    ++compared;
  }
  CHECK(compared > runs / 2);
}

TEST_CASE("any one changed setting gives a note") {
  CHECK(notes_after({}, {}).empty());
  auto const check = [](void (*change)(Program&), std::string_view note) {
    Program changed;
    change(changed);
    check_mentions(notes_after({}, changed), {note});
  };
  check([](Program& p) { p.rule.eps = 1; }, "AdamW.eps was 1e-08 and is now 1");
  check([](Program& p) { p.body_rule.beta1 = 0; }, "group 'body': AdamW.beta1 was 0.9");
  check([](Program& p) { p.scale = keel::DynamicScale{.initial = 64}; },
        "DynamicScale.window was 3");
  check([](Program& p) { p.schedule = {}; }, "no longer set: LinearDecay");
  check([](Program& p) { p.clip = keel::ClipNorm{}; }, "newly set: ClipNorm");
  check([](Program& p) { p.guard.loss_size = 3; }, "DivergenceGuard.loss_size = 3");
  check([](Program& p) { p.recovery.rollback.lr_factor = 1; }, "Rollback.lr_factor was 0.5");
  check([](Program& p) { p.options.zero_grads = true; }, "Options.zero_grads was 0");
  check([](Program& p) { p.options.skip_budget = 1; }, "Options.skip_budget was 100");
  check([](Program& p) { p.options.forward_passes = 2; }, "Options.forward_passes = 2");
  check([](Program& p) { p.sharding.reduction = keel::Reduction::plain; },
        "Sharding.reduction was ordered");
  check([](Program& p) { p.batch.drop_last = true; }, "drop_last");
  check([](Program& p) { p.batch.data.shuffle = false; }, "Dataset.shuffle was 1");
  check([](Program& p) { p.batch.data.seed = 8; }, "seed is the saved run's, 0, not 8");
  check([](Program& p) { p.tensors[0].options.decay = false; },
        "decay was true and is now false for 'embed'");
  check([](Program& p) { p.tensors[0].options.group = "body"; },
        "group was '' and is now 'body' for 'embed'");
  check([](Program& p) { p.tensors[0].options.unit = "u"; },
        "unit was '' and is now 'u' for 'embed'");
  check([](Program& p) { p.tensors[3].options.frozen = false; },
        "frozen was true and is now false for 'base'");
  check_mentions(
      notes_after({}, {}, {}, [](ProgramRun& run) { run.engine.set_has_gradient("gain", false); }),
      {"set_has_gradient was true and is now false for 'gain'"});
}

TEST_CASE("a policy with no describe is compared by its values, or said to be unknown") {
  QuietBatch dirty;
  reinterpret_cast<unsigned char*>(&dirty)[1] = 0xff;
  CHECK(keel::detail::describe(dirty) == keel::detail::describe(QuietBatch{}));
  CHECK(notes_after({.batch = QuietBatch{}}, {.batch = dirty}).empty());
  check_mentions(notes_after({.batch = QuietBatch{}}, {.batch = QuietBatch{.samples = 3}}),
                 {"the digest of", "QuietBatch", "settings was"});
  check_mentions(notes_after({.batch = ListedBatch{}}, {.batch = ListedBatch{}}),
                 {"no describe()", "ListedBatch"});
  // Ranks may still differ in it.
  on_ranks(2, [](Rank& rank) {
    return ProgramRun(rank, {.batch = QuietBatch{.unused = rank.number == 0}}).engine.world();
  });
}

TEST_CASE("a held tensor stays held, unless the program says otherwise") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  BrainRun first({1.0F}, {.lr = 1});
  first.opt.set_has_gradient("w", false);
  checkpoints.save(first.opt);
  for (bool const wanted : {false, true}) {
    BrainRun run({1.0F}, {.lr = 1});
    if (wanted) run.opt.set_has_gradient("w", true);
    check_mentions(joined(checkpoints.resume(run.opt).notes),
                   {wanted ? "is now true for 'w'" : "still false for 'w'"});
    run.grads[0] = 0.5F;
    run.opt.step();
    CHECK(run.weights[0] == (wanted ? 0.5F : 1));
  }
}

TEST_CASE("data of another size is refused, unless an option says what to do") {
  auto const with_size = [](std::int64_t size) {
    return Program{.batch = keel::LockedGlobalBatch{
                       .samples = 24, .micro = 12, .data = {.size = size, .epochs = 1}}};
  };
  for (std::int64_t const size : {40, 60}) {
    check_mentions(
        notes_after(with_size(100), with_size(size)),
        {"refused", "48 samples", "size 100", "size " + std::to_string(size), "restart_data"});
  }
  check_mentions(notes_after(with_size(100), with_size(40), {.allow_other_data = true}),
                 {"the last epoch is over"});
  CHECK(notes_after(with_size(100), with_size(40), {.restart_data = true}) ==
        "Dataset.size was 100 and is now 40\n");
}

TEST_CASE("a load says that the schedule is over, and reports flag the rate") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  Program const shorter{.schedule = keel::LinearDecay{.warmup = 2, .total = 4}};
  auto const [notes, stuck, warnings, restarted] = on_ranks(1, [&](Rank& rank) {
    checkpoints.save(ProgramRun(rank, {}).initialize().train(5).engine);
    ProgramRun run(rank, shorter);
    std::string const text = joined(checkpoints.resume(run.engine).notes);
    keel::StepReport const first = run.step();
    std::string const warned = joined(run.engine.warnings());
    static_cast<void>(checkpoints.resume(run.engine, {.restart_schedule = true}));
    std::vector reports{run.step()};
    checkpoints.save(run.engine);
    static_cast<void>(checkpoints.resume(run.engine));
    reports.push_back(run.step());
    return std::tuple(text, first, warned, reports);
  })[0];
  check_mentions(notes, {"the schedule is over", "update 4", "made 5", "restart_schedule"});
  CHECK((stuck.zero_rate && stuck.applied()));
  check_mentions(warnings, {"the learning rate stays at 0"});
  CHECK((restarted[0].lr == 0 && !restarted[0].zero_rate));
  CHECK((restarted[1].lr == 0.005 && restarted[1].updates == 7));
}

}  // namespace test
