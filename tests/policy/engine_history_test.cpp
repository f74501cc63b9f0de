// Policies that depend on the run so far, in an engine: across ranks, rollbacks and checkpoints.

#include "io/checkpoint/support.hpp"
#include "support/program.hpp"

namespace test {
namespace {

constexpr keel::WarmupStableDecay open_schedule{
    .warmup = 4, .decay = 32, .floor = 0.25, .decay_curve = keel::WarmupStableDecay::Curve::linear};

/// Its batch grows from 2 samples to 6, and each micro-batch has two samples and one token.
Program remembering(keel::ScheduleUnit unit = keel::ScheduleUnit::samples) {
  return {.tensors = {{"body", 300, {.group = "body"}}},
          .scale = keel::StaticScale{.value = 1},
          .schedule = keel::Counted{unit, open_schedule},
          .clip = keel::ZClip{.max_norm = 1e6, .warmup = 3},
          .batch = keel::RampUp{
              .start = 2, .samples = 6, .increment = 2, .ramp_samples = 12, .micro = 2}};
}

/// Steps up to number `last`, with a NaN at 2, the decay before 6, and spikes at 5 and 8.
std::vector<double> run_script_to(ProgramRun& run, std::int64_t last) {
  std::vector<double> figures;
  for (std::int64_t step = run.engine.attempts() + 1; step <= last; ++step) {
    keel::StepReport const r = run.step(step == 2 ? NAN : step == 5 || step == 8 ? 8 : 1);
    if (step == 5) run.engine.start_decay();
    figures.insert(figures.end(), {static_cast<double>(r.total_samples),
                                   static_cast<double>(r.total_tokens), r.lr, r.clip_factor});
  }
  return figures;
}

}  // namespace

TEST_CASE("a counted schedule gives the same rate at the same count, whatever the batch") {
  for (auto const unit : {keel::ScheduleUnit::samples, keel::ScheduleUnit::tokens}) {
    for (bool const ramps : {false, true}) {
      Program program = remembering();
      program.schedule = keel::Counted{unit, keel::LinearDecay{.total = 64}};
      if (!ramps) program.batch = keel::LockedGlobalBatch{.samples = 3};
      auto const reports = on_ranks(2, [&](Rank& rank) {
        ProgramRun run(rank, program);
        run.initialize();
        std::vector<keel::StepReport> all(7);
        for (std::size_t i = 0; i < all.size(); ++i) all[i] = run.step(i == 2 ? NAN : 1);
        return all;
      })[1];
      CHECK((reports.back().samples > reports[0].samples) == ramps);
      CHECK(reports.back().skips == 1);
      for (double count = 0; keel::StepReport const& report : reports) {
        CHECK(report.lr == 0.01 * (1 - count / 64));
        bool const tokens = unit == keel::ScheduleUnit::tokens;
        if (report.applied()) count += static_cast<double>(tokens ? report.tokens : report.samples);
      }
    }
  }
}

TEST_CASE("the clip's history, the totals and a started decay resume on another world size") {
  auto const whole = on_ranks(1, [](Rank& rank) {
    ProgramRun run(rank, remembering());
    std::vector<double> const figures = run_script_to(run.initialize(), 9);
    return std::pair(figures, run.state());
  })[0];
  CHECK(whole.first[7 * 4 + 3] < 0.25);   // The second spike is clipped,
  CHECK(whole.first[8 * 4 + 2] < 0.008);  // and the decay is under way.

  // In the clip's warm-up, straight after start_decay, and in the decay.
  for (std::int64_t const cut : {3, 5, 7}) {
    Folder const folder;
    keel::Checkpoints const checkpoints(folder.path());
    Program program = remembering();
    program.sharding.offload = cut == 5;
    auto const before = on_ranks(2, [&](Rank& rank) {
      ProgramRun run(rank, program);
      std::vector<double> figures = run_script_to(run.initialize(), cut);
      checkpoints.save(run.engine);
      return figures;
    });
    auto const after = on_ranks(3, [&](Rank& rank) {
      ProgramRun run(rank, program);
      static_cast<void>(checkpoints.resume(run.engine));
      std::vector<double> figures = before[1];
      std::ranges::copy(run_script_to(run, 9), std::back_inserter(figures));
      return std::pair(figures, run.state());
    });
    CHECK(std::ranges::count(after, whole) == 3);
  }
}

TEST_CASE("one rank's start_decay starts the decay on all") {
  for (bool const offload : {false, true}) {
    Program program = remembering();
    program.sharding.offload = offload;
    auto const reports = on_ranks(3, [&](Rank& rank) {
      ProgramRun run(rank, program);
      run.initialize().train(3);
      if (rank.number == 1) run.engine.start_decay();
      return run.step();
    });
    for (keel::StepReport const& report : reports)
      CHECK(report.decay_start == report.total_samples - report.samples);
  }
}

TEST_CASE("a rollback restores the clip's history and the totals, and keeps a started decay") {
  Program program = remembering();
  program.recovery.rollback = {.every = 4, .keep = 2, .skips = 1};
  auto const [saved, restored, started, next] = on_ranks(2, [&](Rank& rank) {
    ProgramRun run(rank, program);
    auto const counters = [&] {
      keel::detail::Counters all = run_state(run.engine)->counters();
      std::erase_if(all, [](auto const& entry) {
        return !entry.first.starts_with("clip.") && !entry.first.starts_with("run.total_");
      });
      return all;
    };
    run.initialize().train(4);
    auto const at_snapshot = counters();
    std::int64_t const start = run.step().total_samples;
    run.engine.start_decay();
    run.train(2).step(NAN);
    auto const back = counters();
    return std::tuple(at_snapshot, back, start, run.step());
  })[1];
  CHECK(saved.size() == 6);
  CHECK(saved.at("clip.count") == "4");
  CHECK(restored == saved);
  CHECK((next.rollbacks == 1 && next.updates == 5 && next.decay_start == started));
}

TEST_CASE("a load that restarts the schedule or the guards restarts their counts and history") {
  Folder const folder;
  keel::Checkpoints const checkpoints(folder.path());
  auto const after = [&](Program const& program, keel::LoadOptions const& options) {
    return on_ranks(1, [&](Rank& rank) {
      ProgramRun run(rank, program);
      std::string const notes = joined(checkpoints.resume(run.engine, options).notes);
      return std::pair(run.step(8), notes);
    })[0];
  };
  on_ranks(1, [&](Rank& rank) {
    ProgramRun run(rank, remembering());
    run_script_to(run.initialize(), 7);
    checkpoints.save(run.engine);
    return 0;
  });
  for (keel::LoadOptions const& options :
       {keel::LoadOptions{.restart_schedule = true}, {.restart_counters = true}}) {
    keel::StepReport const report = after(remembering(), options).first;
    CHECK((report.lr == 0.0025 && report.decay_start == -1));
    CHECK((report.total_samples == report.samples && report.total_tokens == report.tokens));
    CHECK((report.clip_factor == 1) == options.restart_counters);
  }
  keel::StepReport const new_data = after(remembering(), {.restart_data = true}).first;
  CHECK((new_data.clip_factor == 1 && new_data.decay_start > 0));

  Program other = remembering();
  other.clip = unclipped;
  other.schedule = keel::Counted{keel::ScheduleUnit::tokens, keel::LinearDecay{.total = 4}};
  check_mentions(after(other, {}).second, {"clip policy was ZClip and is now ClipNorm",
                                           "cannot follow", "it ends after 4 tokens"});
  check_mentions(errors_on_ranks(1,
                                 [&](Rank& rank) {
                                   ProgramRun run(rank, remembering(keel::ScheduleUnit::tokens));
                                   static_cast<void>(checkpoints.resume(run.engine));
                                 })[0],
                 {"a decay was started", "samples", "now counts tokens"});
}

TEST_CASE("a checkpoint with no totals opens for a counted schedule only if that restarts") {
  Folder const folder;
  auto const [refusal, uncounted, restarted] = on_ranks(1, [&](Rank& rank) {
    Program const program{.tensors = {{"embed", {17, 31}, {.group = "body"}}}};
    Program counted = program;
    counted.schedule = remembering().schedule;
    keel::Checkpoints const checkpoints(folder.path());
    ProgramRun old(rank, program);
    static_cast<void>(keel::load_checkpoint(old.engine, KEEL_CHECKPOINT_V2,
                                            {.allow_unused = true, .restart_data = true}));
    keel::StepReport const report = old.step();
    checkpoints.save(old.engine);  // Its totals would now be too low.
    ProgramRun run(rank, counted);
    std::string error;
    try {
      static_cast<void>(checkpoints.resume(run.engine));
    } catch (std::exception const& refused) {
      error = refused.what();
    }
    static_cast<void>(checkpoints.resume(run.engine, {.restart_schedule = true}));
    return std::tuple(error, report, run.step());
  })[0];
  check_mentions(refusal, {"counts samples", "does not say how many", "restart_schedule"});
  CHECK((uncounted.applied() && uncounted.total_samples == -1 && uncounted.total_tokens == -1));
  CHECK((restarted.total_samples == 2 && restarted.lr == 0.0025));
}

}  // namespace test
