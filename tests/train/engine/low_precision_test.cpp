#include "support/low_precision.hpp"

#include <optional>

#include <keel/io/checkpoint.hpp>

#include "support/casts.hpp"
#include "support/engine.hpp"
#include "support/folder.hpp"

namespace test {

/// What a user can see of a `NarrowRun`.
struct NarrowView {
  std::string reports;
  std::vector<std::vector<float>> arrays;
  std::vector<CopyBytes> copies;
  float scale = 0;

  friend bool operator==(NarrowView const&, NarrowView const&) = default;
};

/// 8-bit state and both kinds of copy. Gradients follow from the copies that the model is lent, and
/// from an activation that is cast under a delayed scale, so a stale byte changes all that follows.
class NarrowRun {
 public:
  using Engine = TestEngine<bfloat16, keel::Int8State, keel::Fp8, keel::Recovery>;

  struct Shape {
    char const* name;
    std::int64_t count;
    keel::Fp8Copy copy;
  };
  static constexpr Shape shapes[] = {{"one", 9001, keel::Fp8Copy::per_tensor},
                                     {"small", 77, keel::Fp8Copy::per_tensor},
                                     {"blocks", 4192, keel::Fp8Copy::mxfp8},
                                     {"plain", 301, keel::Fp8Copy::none}};

  std::int64_t fail_from = INT64_MAX;  ///< The step, from 0, from which the loss is NaN.

  NarrowRun(Rank& rank, keel::Sharding sharding, bool borrowed = false,
            keel::Recovery recovery = no_recovery)
      : rank_(rank),
        x_(params_.declare_scale<keel::e4m3>("x")),
        engine_{rank.backend,
                filled(borrowed),
                rank.comm,
                keel::AdamW{.lr = 0.01},
                recovery,
                keel::Sharding{sharding.stage, sharding.reduction, sharding.offload, 8192, 1},
                keel::LockedGlobalBatch{.samples = 3}} {
    engine_.initialize([](keel::TensorInit const& tensor) {
      std::ranges::copy(first_values(tensor.values.size()), tensor.values.begin());
    });
  }

  Engine& engine() { return engine_; }

  NarrowRun& train(int steps) {
    for (int step = 0; step < steps; ++step) {
      for (keel::MicroBatch const& batch : engine_.micro_batches()) {
        auto const pass = engine_.begin(batch, 1);
        run(pass, batch.sample(0));
        pass.finish(engine_.attempts() >= fail_from ? not_a_number() : 2);
      }
      keel::StepReport const report = engine_.step();
      reports_ += keel::detail::concat(name_of(report.cause), " ", report.tensor, " ",
                                       keel::detail::brief(report.fp8_share), "; ");
    }
    return *this;
  }

  NarrowView view() {
    NarrowView seen{reports_, {}, {}};
    for (Shape const& shape : shapes) {
      seen.arrays.push_back(engine_.master(shape.name));
      for (int const slot : {0, 1}) seen.arrays.push_back(engine_.slot(shape.name, slot));
    }
    engine_.evaluate(1, [&](std::int64_t /*batch*/, keel::Pass& pass) {
      auto const unit = pass.forward("layer");
      for (Shape const& shape : std::span(shapes).first(3))
        seen.copies.push_back(
            CopyBytes::read(rank_.device(), unit.fp8_weights(shape.name), shape.count));
      seen.scale = cast(pass, 1e6F);  // It must not count.
      return keel::BatchLoss{1, 1};
    });
    return seen;
  }

 private:
  static std::vector<bfloat16> first_values(std::size_t count) {
    return random_values<bfloat16>(count, static_cast<unsigned>(count));
  }

  keel::Parameters<bfloat16> const& filled(bool borrowed) {
    params_.declare("anchor", 1, {.unit = "layer"});
    for (auto const& [name, count, copy] : shapes) {
      std::vector<bfloat16> const values = first_values(static_cast<std::size_t>(count));
      if (borrowed) {
        params_.add(name, rank_.hold(values), rank_.hold(std::vector<bfloat16>(values.size())),
                    count, {.fp8 = copy});
      } else {
        params_.declare(name, count, {.unit = "layer", .fp8 = copy});
      }
    }
    return params_;
  }

  /// Returns the scale.
  float cast(keel::Pass const& pass, float value) {
    rank_.write(activation_, std::vector<float>(8, value));
    keel::DelayedScale<keel::e4m3> const delayed = pass.fp8_scale(x_);
    keel::quantize(rank_.backend,
                   keel::DelayedFp8{reinterpret_cast<keel::e4m3*>(activation_ + 8), delayed},
                   activation_, {1, 8});
    return keel::detail::fetch(rank_.device(), delayed.scale).scale;
  }

  /// Sample 7, which only one rank sees, saturates.
  void run(keel::Pass const& pass, std::int64_t sample) {
    float const scale = cast(pass, sample == 7 ? 100 : 1 + static_cast<float>(sample % 3));
    auto const unit = pass.backward("layer");
    for (Shape const& shape : shapes) {
      CopyBytes copy{std::vector<std::uint8_t>(static_cast<std::size_t>(shape.count), 3), {}, 1};
      if (shape.copy != keel::Fp8Copy::none)
        copy = CopyBytes::read(rank_.device(), unit.fp8_weights(shape.name), shape.count);
      std::vector<bfloat16> gradient;
      for (std::size_t i = 0; i < copy.codes.size(); ++i) {
        float const own =
            copy.scale != 0 ? copy.scale : static_cast<float>(copy.block_scales[i / 32]);
        gradient.emplace_back((static_cast<float>(copy.codes[i]) - scale) *
                              (own + static_cast<float>(sample)));
      }
      rank_.write(unit.grad<bfloat16>(shape.name), gradient);
    }
  }

  Rank& rank_;
  float* activation_ = rank_.hold(std::vector<float>(10));
  keel::Parameters<bfloat16> params_;
  keel::ScaleId<keel::e4m3> x_;
  Engine engine_;
  std::string reports_;
};

NarrowView narrow_view(int world, std::function<NarrowView(Rank&)> const& work) {
  std::vector<NarrowView> const views = on_ranks(world, work);
  CHECK(std::ranges::count(views, views[0]) == world);
  return views[0];
}

NarrowView narrow_alone(int steps) {
  return narrow_view(1, [&](Rank& rank) { return NarrowRun(rank, {}).train(steps).view(); });
}

void check_narrow_strategies(int world) {
  NarrowView const alone = narrow_alone(4);
  REQUIRE(alone.reports == "none  0; none  0; fp8_saturation x 0.3333; none  0; ");
  REQUIRE(alone.copies[2] == CopyBytes::of(alone.arrays[6], 0));
  REQUIRE(alone.copies[0] == CopyBytes::of(alone.arrays[0], alone.copies[0].scale));
  for (keel::Sharding const& sharding : strategies()) {
    if (sharding.reduction != keel::Reduction::ordered) continue;
    for (bool const borrowed : {false, true}) {
      if (borrowed && sharding.stage != 1) continue;
      INFO(describe(sharding) << "borrowed " << borrowed);
      CHECK(narrow_view(world, [&](Rank& rank) {
              return NarrowRun(rank, sharding, borrowed).train(4).view();
            }) == alone);
    }
  }
}

TEST_CASE("8-bit state and fp8 copies have the same bits under every strategy") {
  check_narrow_strategies(1);
}

TEST_CASE("8-bit state and fp8 copies have one rank's bits on three") {
  check_narrow_strategies(3);
}

TEST_CASE("a run with 8-bit state and fp8 resumes bit for bit on other ranks") {
  NarrowView straight = narrow_alone(5);
  straight.reports = "none  0; none  0; ";
  for (auto const& [before, after] : {std::pair(1, 1), std::pair(3, 2)}) {
    Folder const folder;
    on_ranks(before, [&](Rank& rank) {
      return keel::Checkpoints(folder.path()).save(NarrowRun(rank, {}).train(3).engine()).step;
    });
    CHECK(straight == narrow_view(after, [&](Rank& rank) {
            NarrowRun run(rank, {3, keel::Reduction::ordered, true});
            static_cast<void>(keel::Checkpoints(folder.path()).resume(run.engine()));
            return run.train(2).view();
          }));
  }
}

TEST_CASE("a rollback restores 8-bit state and fp8 scales from ranks that each kept a part") {
  NarrowView then = narrow_alone(2);
  for (int const world : {1, 3}) {
    NarrowView const now = narrow_view(world, [&](Rank& rank) {
      NarrowRun run(rank, {0, keel::Reduction::ordered, world == 1}, false,
                    {{.budget = 0}, {.every = 2, .skips = 2}});
      run.fail_from = 4;
      return run.train(6).view();
    });
    then.reports = now.reports;
    CHECK(now == then);
  }
}

TEST_CASE("checkpoints convert between 8-bit state and fp32 state") {
  Folder const narrow;
  Folder const wide;
  using Slots = std::vector<std::vector<float>>;
  auto const plain = [](Rank& rank) {
    keel::Parameters<half> params;
    params.declare("one", NarrowRun::shapes[0].count);
    return TestEngine<half>{rank.backend, params, rank.comm};
  };
  auto const slots = [](auto& engine) {
    return Slots{engine.slot("one", 0), engine.slot("one", 1)};
  };
  auto const [saved, widened, trained, narrowed] = on_ranks(1, [&](Rank& rank) {
    std::array<Slots, 4> seen;
    NarrowRun run(rank, {});
    keel::Checkpoints(narrow.path()).save(run.train(2).engine());
    seen[0] = slots(run.engine());
    auto engine = plain(rank);
    static_cast<void>(keel::Checkpoints(narrow.path()).resume(engine, {.allow_unused = true}));
    seen[1] = slots(engine);
    auto const pass = engine.begin(engine.micro_batches()[0], 1);
    rank.write(pass.grad<half>("one"), random_values<half>(9001, 1, 100));
    pass.finish(1);
    engine.step();
    seen[2] = slots(engine);
    keel::Checkpoints(wide.path()).save(engine);
    static_cast<void>(keel::Checkpoints(wide.path()).resume(run.engine(), {.allow_missing = true}));
    seen[3] = slots(run.engine());
    return seen;
  })[0];
  CHECK(widened == saved);
  int wrong = 0;
  for (std::size_t slot = 0; slot < 2; ++slot) {
    float const floor = largest_of(trained[slot]) * (slot == 0 ? 0x1p-15F : 0x1p-31F);
    for (std::size_t i = 0; i < trained[slot].size(); ++i) {
      float const exact = trained[slot][i];
      wrong += std::abs(narrowed[slot][i] - exact) <= std::max(std::abs(exact) / 16, floor) ? 0 : 1;
    }
  }
  CHECK((wrong == 0 && narrowed != trained));
}

TEST_CASE("weights that a load skips get their scale from themselves") {
  Folder const folder;
  auto const [kept, loaded] = on_ranks(1, [&](Rank& rank) {
    keel::Checkpoints(folder.path()).save(NarrowRun(rank, {}).train(2).engine());
    NarrowRun run(rank, {});
    NarrowView const fresh = run.view();
    static_cast<void>(keel::Checkpoints(folder.path()).resume(run.engine(), {.skip = {"one"}}));
    NarrowView const now = run.view();
    return std::pair(now.copies[0] == fresh.copies[0],
                     now.copies[1].scale != fresh.copies[1].scale);
  })[0];
  CHECK((kept && loaded));
}

TEST_CASE("a block of 8-bit state that is written in parts gets the codes of one write") {
  std::vector<float> const values = random_values<float>(70, 1);
  auto const written = [&](std::vector<std::int64_t> const& cuts) {
    return on_ranks(1, [&](Rank& rank) {
      NarrowRun run(rank, {});
      auto const state = run_state(run.engine());
      auto const slices = state->slices();
      auto const slice = *std::ranges::find(slices, 77, &keel::detail::TensorSlice::count);
      for (std::size_t i = cuts.size() - 1; i-- > 0;) {
        auto const part = slice.part(cuts[i], cuts[i + 1] - cuts[i]);
        write_array(*state, part, part.slots[0], part.within(std::span(values)));
      }
      return run.engine().slot("small", 0);
    })[0];
  };
  std::vector<float> const whole = written({0, 70});
  check_near(whole[69], values[69], 1.0 / 16);
  CHECK(written({0, 5, 31, 33, 65, 70}) == whole);
}

TEST_CASE(
    "under ZeRO a tensor with one scale is gathered as fp8 alone, in the step's two collectives") {
  auto const gathered = [](keel::Fp8Copy copy) {
    return on_ranks(2, [&](Rank& rank) {
      keel::Parameters<bfloat16> params;
      auto const w = params.declare("w", 16384, {.fp8 = copy});
      NarrowRun::Engine engine{rank.backend, params, rank.comm, no_recovery, keel::Zero2{}};
      engine.initialize(
          [](keel::TensorInit const& tensor) { std::ranges::fill(tensor.values, 1); });
      auto const pass = engine.begin(engine.micro_batches()[0], 1);
      std::string refusal;
      try {
        static_cast<void>(pass.weights(w));
      } catch (std::invalid_argument const& error) {
        refusal = error.what();
      }
      pass.finish(1);
      rank.comm.notes->calls.clear();
      engine.step();
      return std::pair(rank.comm.notes->calls, refusal);
    })[0];
  };
  using keel::detail::concat, keel::detail::MergeTask;
  CHECK(gathered(keel::Fp8Copy::none)
            .first.ends_with(concat(MergeTask::record_bytes(0), " all_gather:16384 ")));
  auto const [calls, refusal] = gathered(keel::Fp8Copy::per_tensor);
  CHECK(calls.ends_with(concat(MergeTask::record_bytes(1), " all_gather:8192 ")));
  check_mentions(refusal, {"'w' is lent only as its fp8 copy"});
}

TEST_CASE("optimizers with scales of their own skip together, and name the rank") {
  auto const reports = on_ranks(2, [](Rank& rank) {
    keel::Parameters<half> params;
    params.add("w", rank.hold(std::vector<half>(8)), rank.hold(std::vector<half>(8)), 8);
    std::optional<keel::ScaleId<keel::e4m3>> x;
    if (rank.number == 1) x = params.declare_scale<keel::e4m3>("x");
    keel::Optimizer opt{rank.backend, params, rank.comm, keel::Fp8{}};
    float* const values = rank.hold(std::vector<float>(10, 1000));
    if (x) {
      keel::quantize(rank.backend,
                     keel::DelayedFp8{reinterpret_cast<keel::e4m3*>(values + 8), opt.fp8_scale(*x)},
                     values, {1, 8});
    }
    keel::StepReport const first = opt.step();
    return std::pair(first, opt.step());
  });
  for (auto const& [first, second] : reports)
    CHECK((first.cause == keel::Cause::fp8_saturation && first.rank == 1 && second.applied()));
  CHECK(reports[1].first.tensor == "x");
}

}  // namespace test
