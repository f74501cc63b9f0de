#include <keel/keel.cuh>

// Each policy lacks KEEL_HD on one member.

struct Rule {
  double lr = 1;
  static constexpr int slots = 0;
  using Coefficients = float;

  KEEL_HD Coefficients prepare(keel::RuleStep step) const { return static_cast<float>(step.lr); }

  template <keel::math::Value V>
  static void apply(Coefficients rate, V& weight, V grad, V* /*slot*/) {
    weight -= rate * grad;
  }
};

struct Clip {
  double clip_factor(keel::StepFacts const& /*facts*/) const { return 1; }
};

struct Detector {
  struct State {};
  static State start() { return {}; }
  keel::Cause inspect(State /*state*/, keel::StepFacts const& /*facts*/) const { return {}; }
};

struct State : keel::Fp32State {
  template <keel::ElementAccess Io>
  static void store_slot(Io io, float* slot, typename Io::Value value, keel::RoundingRng /*rng*/) {
    io.store(slot, value);
  }
};

void step(cudaStream_t stream, keel::Parameters<float> const& params) {
  keel::Optimizer{keel::Cuda{stream},
                  params,
                  Rule{},
                  Clip{},
                  State{},
                  keel::AnyOf{keel::NonFinite{}, Detector{}}}
      .step_async();
}
