#include <keel/keel.hpp>

struct Unmarked {
  double lr = 1;
  static constexpr int slots = 1;
  using Coefficients = float;

  [[nodiscard]] static float prepare(keel::RuleStep /*step*/) { return 1; }
  template <keel::math::Value V>
  static void apply(float /*rate*/, V& weight, V grad, V* /*slot*/) {
    weight -= grad;
  }
};

void build(keel::Parameters<keel::half> const& params) {
  using namespace keel;
  Optimizer const sound{Cpu{}, params, ClipNorm{}, AdamW{}, Group{"head", Lion{}}};
#if defined(MISUSE)
  Optimizer const two_rules{Cpu{}, params, AdamW{}, Sgd{}};
  Optimizer const two_scales{Cpu{}, params, DynamicScale{}, AdamW{}, StaticScale{}};
  Optimizer const two_detectors{Cpu{}, params, NonFinite{}, NonFinite{}};
  Optimizer const two_clips{Cpu{}, params, ClipNorm{}, NoClip{}};
  Optimizer const two_schedules{Cpu{}, params, ConstantRate{}, CosineDecay{}};
  Engine const two_strategies{Cpu{}, params, Zero1{}, Zero3{}};
  Optimizer const no_policy{Cpu{}, params, 3e-4};
  Optimizer<Cpu, half, AdamW> const policy_not_in_type{Cpu{}, params, DynamicScale{}};
  Optimizer<Cpu, half, AdamW> const recovery_not_in_type{Cpu{}, params, Retry{}};
  Optimizer<Cpu, half, AdamW> const unnamed_rule{Cpu{}, params, Group{"head", Sgd{}}};
  Optimizer const sharded_optimizer{Cpu{}, params, Zero1{}};
  Optimizer const remainder_of_fp16{Cpu{}, params, RemainderState{}};
  Optimizer const unmarked_slots{Cpu{}, params, Unmarked{}, Int8State{}};
#endif
}
