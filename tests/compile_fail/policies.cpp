#include <keel/keel.hpp>

struct ScaleWithoutObserve {
  struct State {};
  static State start() { return {}; }
  static double scale(State /*state*/) { return 1; }
};

void build(keel::Parameters<keel::half> const& params) {
  using namespace keel;
#if defined(TWO_RULES)
  Optimizer const opt{Cpu{}, params, AdamW{}, Sgd{}};
#elif defined(TWO_SCALES)
  Optimizer const opt{Cpu{}, params, DynamicScale{}, AdamW{}, StaticScale{}};
#elif defined(TWO_DETECTORS)
  Optimizer const opt{Cpu{}, params, NonFinite{}, NonFinite{}};
#elif defined(TWO_CLIPS)
  Optimizer const opt{Cpu{}, params, ClipNorm{}, NoClip{}};
#elif defined(TWO_SCHEDULES)
  Optimizer const opt{Cpu{}, params, ConstantRate{}, CosineDecay{}};
#elif defined(NO_POLICY)
  Optimizer const opt{Cpu{}, params, 3e-4};
#elif defined(INCOMPLETE_POLICY)
  Optimizer const opt{Cpu{}, params, ScaleWithoutObserve{}};
#elif defined(POLICY_NOT_IN_TYPE)
  Optimizer<Cpu, half, AdamW> const opt{Cpu{}, params, DynamicScale{}};
#elif defined(GROUP_OF_OTHER_RULE)
  Optimizer const opt{Cpu{}, params, AdamW{}, Group{"head", Sgd{}}};
#elif defined(SHARDED_OPTIMIZER)
  Optimizer const opt{Cpu{}, params, Zero1{}};
#elif defined(TWO_STRATEGIES)
  Engine const engine{Cpu{}, params, Zero1{}, Zero3{}};
#elif defined(RECOVERY_NOT_IN_TYPE)
  Optimizer<Cpu, half, AdamW> const opt{Cpu{}, params, Retry{}};
#else
  Optimizer const opt{Cpu{}, params, ClipNorm{}, AdamW{}, Group{"head", AdamW{}}};
#endif
}
