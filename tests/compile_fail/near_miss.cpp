#include <keel/keel.hpp>

// Each policy has one mistake, which is there only under MISUSE.
#if defined(MISUSE)
#define CONST
#define UNLESS_MISUSED(...)
#else
#define CONST const
#define UNLESS_MISUSED(...) __VA_ARGS__
#endif

namespace near_miss {

using namespace keel;

struct Rule {
  double lr;
  static constexpr int slots = 0;
  using Coefficients = float;
  static float prepare(RuleStep step);
  template <math::Value V>
  UNLESS_MISUSED(static)
  void apply(float /*rate*/, V& /*weight*/, V /*grad*/, V* /*slot*/) {}
};

struct State : Fp32State {
  template <ElementAccess Io>
  static void store_slot(Io /*io*/, float* /*slot*/,
                         typename Io::Value /*value*/ UNLESS_MISUSED(, RoundingRng /*rng*/)) {}
};

struct Scale {
  struct State {};
  static State start();
  static double scale(State state);
  UNLESS_MISUSED(static void observe(State& state, StepFacts const& facts, Cause cause);)
};

struct Detector {
  struct State {};
  static State start();
  Cause inspect(State& state, StepFacts const& facts) CONST;
};

struct Clip {
  [[nodiscard]] double clip_factor(StepFacts const& facts) CONST;
};

struct Rate {
  std::conditional_t<(UNLESS_MISUSED(true ||) false), double, std::vector<double>> table;
  static double rate_factor(std::int64_t update);
};

struct Batch {
  UNLESS_MISUSED(Dataset data;)
  static std::int64_t window_size(std::int64_t position, std::int64_t available, int world);
  static std::int64_t micro_size(std::int64_t position, std::int64_t available);
};

struct Strategy {
  int stage;
  Reduction reduction;
  bool offload;
  std::int64_t bucket_elements;
  UNLESS_MISUSED(std::int64_t digest_every;)
};

struct Response {
  [[nodiscard]] Action respond(StepReport const& report) CONST;
};

#if defined(MISUSE)
struct Checked {
  static double rate_factor(std::int64_t update);
  void validate(int world) const;
};

struct Idle {
  double lr;
  static constexpr int slots = 0;
  using Coefficients = float;
  static float prepare(RuleStep step);
  template <math::Value V>
  static void apply(float /*rate*/, V /*weight*/, V /*grad*/, V* /*slot*/) {}
};

struct Grouped : Lion {
  Coefficients prepare(RuleStep step);
};

struct Joined : NonFinite {
  State start();
};

void nest(Parameters<half> const& params) {
  Optimizer const opt{Cpu{}, params, Group{"g", Grouped{}}, AnyOf{SpikeGuard{}, Joined{}}};
}

template <class Policy>
void build(Parameters<half> const& params) {
  Engine const engine{Cpu{}, params, Policy{}};
}

auto const all = {build<Rule>,     build<State>,   build<Scale>, build<Detector>,
                  build<Clip>,     build<Rate>,    build<Batch>, build<Strategy>,
                  build<Response>, build<Checked>, build<Idle>};
#else
static_assert(UpdateRule<Rule> && StatePolicy<State> && ScalePolicy<Scale> &&
              OverflowDetector<Detector> && ClipPolicy<Clip> && Schedule<Rate> &&
              BatchSizePolicy<Batch> && ShardingStrategy<Strategy> && RecoveryPolicy<Response>);
#endif

}  // namespace near_miss

#undef CONST
#undef UNLESS_MISUSED
