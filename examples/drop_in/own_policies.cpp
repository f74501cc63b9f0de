// A loss scale and an update rule that keel does not have. Built by nvcc and given --cuda, it runs
// them on both back ends, which must agree to the bit.

#if defined(__CUDACC__)
#include <keel/optimizer.cuh>
#else
#include <keel/optimizer.hpp>
#endif

#include <array>
#include <cstdint>
#include <iostream>
#include <string_view>
#include <vector>

// [scale]
/// Falls fast at an overflow, and climbs a little with every step that is applied.
struct CreepingScale {
  double initial = 0x1p20;
  double climb = 1.02;

  struct State {
    double scale;

    void fields(keel::FieldVisitor auto&& field) { field("scale", scale); }  // For checkpoints.
  };

  [[nodiscard]] static char const* name() { return "CreepingScale"; }
  [[nodiscard]] State start() const { return {initial}; }
  [[nodiscard]] KEEL_HD static double scale(State const& state) { return state.scale; }

  KEEL_HD void observe(State& state, keel::StepFacts const& /*facts*/, keel::Cause cause) const {
    if (keel::overflowed(cause)) state.scale /= 8;
    if (cause == keel::Cause::none) state.scale *= climb;
  }
};
static_assert(keel::ScalePolicy<CreepingScale>);
// [end]

// [rule]
/// Divides each gradient by the root of its recent mean square.
struct RmsProp {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;

  static constexpr int slots = 1;

  struct Coefficients {
    float lr, alpha, eps;
  };

  [[nodiscard]] static char const* name() { return "RmsProp"; }

  [[nodiscard]] KEEL_HD Coefficients prepare(keel::RuleStep step) const {
    return {static_cast<float>(step.lr), static_cast<float>(alpha), static_cast<float>(eps)};
  }

  template <keel::math::Value V>
  KEEL_HD static void apply(Coefficients const& c, V& weight, V grad, V* slot) {
    slot[0] = c.alpha * slot[0] + (V(1) - c.alpha) * grad * grad;
    weight -= c.lr * grad / (keel::math::sqrt(slot[0]) + c.eps);
  }
};
static_assert(keel::UpdateRule<RmsProp>);
// [end]

namespace {

constexpr std::size_t count = 600;

struct Arrays {
  std::array<keel::half, count> weights;
  std::array<keel::half, count> grads;
};

/// Draws each weight to a target of its own. The host and the back end can both reach `arrays`.
/// Returns the masters, or nothing if they have not arrived.
template <keel::Backend B>
std::vector<float> fit(char const* where, B backend, Arrays& arrays) {
  arrays = {};
  keel::Parameters<keel::half> params;
  params.add("weights", arrays.weights.data(), arrays.grads.data(), count);
  // [use]
  keel::Optimizer opt{backend, params, RmsProp{.lr = 0.02}, CreepingScale{}};
  // [end]

  keel::StepReport report;
  for (int step = 0; step < 120; ++step) {
    float const scale = opt.loss_scale();
    float loss = 0;
    for (std::size_t i = 0; i < count; ++i) {
      float const error = arrays.weights[i] - static_cast<float>(i) / count;
      loss += error * error / 2;
      arrays.grads[i] = scale * error;
    }
    report = opt.step(loss);
  }
  std::cout << where << ": " << report << "; " << report.skips << " skipped\n";
  return report.loss < 0.1 && report.skips > 0 ? opt.master("weights") : std::vector<float>();
}

}  // namespace

int main([[maybe_unused]] int argc, [[maybe_unused]] char** argv) {
  Arrays arrays;
  std::vector<float> const on_cpu = fit("CPU", keel::Cpu{}, arrays);
  if (on_cpu.empty()) return 1;
  if (argc < 2 || argv[1] != std::string_view("--cuda")) return 0;
#if defined(__CUDACC__)
  Arrays* managed = nullptr;
  if (cudaError_t const status = cudaMallocManaged(&managed, sizeof(Arrays));
      status != cudaSuccess) {
    std::cerr << "no CUDA device: " << cudaGetErrorString(status) << '\n';
    return 77;
  }
  bool const same = fit("CUDA", keel::Cuda{cudaStreamPerThread}, *managed) == on_cpu;
  cudaFree(managed);
  std::cout << (same ? "the same weights on both\n" : "the back ends differ\n");
  return same ? 0 : 1;
#else
  std::cerr << "--cuda needs a build by nvcc\n";
  return 2;
#endif
}
