#include "support/own_policies.hpp"

#include "io/checkpoint/support.hpp"

namespace test {
namespace {

/// Gradients have few bits, so that their sums over micro-batches are exact.
template <keel::Element T>
using Short = std::conditional_t<std::same_as<T, float>, half, T>;

/// An engine of none but the user's policies, whose gradient is the weights that the model sees.
template <keel::Element T>
class OwnRun {
 public:
  static constexpr std::int64_t size = 9001;

  OwnRun(Rank& rank, bool offload, own::FixedClip clip = {})
      : engine{rank.backend, declared(), rank.comm, own::SmallBuckets{offload}, clip}, rank_(rank) {
    engine.initialize([](keel::TensorInit const& tensor) {
      std::ranges::copy(random_values<float>(size, 1), tensor.values.begin());
    });
  }

  keel::StepReport step(double loss) {
    for (keel::MicroBatch const& batch : engine.micro_batches()) {
      keel::Pass const pass = engine.begin(batch, 1);
      std::vector<T> gradient;
      float const scale = engine.loss_scale();
      for (float const weight : rank_.read(pass.weights<T>("w"), size))
        gradient.emplace_back(Short<T>(weight) * scale);
      rank_.write(pass.grad<T>("w"), gradient);
      pass.finish(loss);
    }
    return engine.step();
  }

  RunView view() const {
    return {{engine.master("w"), engine.slot("w", 0)},
            engine.attempts(),
            engine.updates(),
            engine.window().first,
            engine.loss_scale()};
  }

  keel::Engine<Backend, T, SpyComm, own::HeavyBall, own::CompensatedState, own::DoublingScale,
               own::SumGuard, own::FixedClip, own::Alternating, own::SmallBuckets,
               own::GrowingBatch, own::UndoSpikes>
      engine;

 private:
  static keel::Parameters<T> declared() {
    keel::Parameters<T> params;
    params.declare("w", size);
    return params;
  }

  Rank& rank_;
};

/// The same run in plain floats: each weight's value and momentum after some updates.
template <keel::Element T>
std::vector<std::vector<float>> expected_own_arrays(int updates) {
  auto const stored = [](float value) {
    auto const near = static_cast<float>(T(value));
    return near + keel::bfloat16(value - near);
  };
  std::vector<float> weights = random_values<float>(OwnRun<T>::size, 1);
  std::vector<float> momenta(weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    weights[i] = stored(weights[i]);
    for (int update = 0; update < updates; ++update) {
      float const momentum = 0.5F * momenta[i] + 0.5F * Short<T>(weights[i]);
      weights[i] = stored(weights[i] - (update % 2 == 0 ? 0.125F : 0.0625F) * momentum);
      momenta[i] = keel::bfloat16(momentum);
    }
  }
  return {weights, momenta};
}

template <keel::Element T>
void check_own_policies() {
  for (bool const offload : {false, true}) {
    INFO("offload " << offload);
    TwoFolders const folders;
    keel::Checkpoints const& checkpoints = folders.plain;
    on_ranks(2, [&](Rank& rank) {
      OwnRun<T> run(rank, offload);
      run.step(5);
      run.step(5);
      folders.save_both_ways(run.engine, [&] { run.step(5); });
      return 0;
    });
    folders.check_same(1);
    struct Outcome {
      RunView resumed;
      RunView undone;
      keel::Action action;
      std::size_t differences;
      std::string notes;
    };
    Outcome const seen = on_ranks(3, [&](Rank& rank) {
      OwnRun<T> run(rank, !offload);
      static_cast<void>(checkpoints.resume(run.engine));
      run.step(20);  // A spike, unless the detector's state has come back.
      run.step(1);
      RunView const resumed = run.view();
      run.step(1);
      keel::Action const action = run.step(1000).action;
      RunView const undone = run.view();
      for (keel::MicroBatch const& batch : run.engine.micro_batches())
        run.engine.begin(batch, 1).finish(1);
      std::size_t const differences = run.engine.cross_check().size();
      OwnRun<T> other(rank, offload, {.factor = 0.25});
      return Outcome{resumed, undone, action, differences,
                     joined(checkpoints.resume(other.engine).notes)};
    })[0];
    CHECK((seen.resumed == RunView{expected_own_arrays<T>(4), 4, 4, 10, 16}));
    CHECK(seen.action == keel::Action::roll_back);
    CHECK((seen.undone == RunView{expected_own_arrays<T>(4), 6, 4, 16, 16}));
    CHECK(seen.differences == 0);
    check_mentions(seen.notes, {"FixedClip.factor was 0.5 and is now 0.25"});
  }
}

}  // namespace

TEST_CASE("a user's models of all nine concepts run, resume and roll back, also under offload") {
  check_own_policies<half>();
#if !defined(__CUDACC__)
  check_own_policies<bfloat16>();
  check_own_policies<float>();
#endif
}

}  // namespace test
