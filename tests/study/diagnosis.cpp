// diagnosis_study FIRST_SEED RUNS: trains a small model, healthy and with each kind of fault, under
// the default guards and rollback. Fails on any rollback in a healthy run, or under 95% of right
// causes.

#include <array>
#include <cmath>
#include <iostream>
#include <map>
#include <random>
#include <string>

#include <keel/keel.hpp>

#include "net.hpp"

namespace {

using keel::Cause;

constexpr int steps = 400;

/// Each fault goes by the cause that is right for it.
constexpr std::array faults{Cause::none,
                            Cause::scale_too_high,
                            Cause::non_finite_loss,
                            Cause::non_finite_gradient,
                            Cause::corrupt_weights,
                            Cause::loss_spike,
                            Cause::norm_spike,
                            Cause::divergence,
                            Cause::underflow};

struct Result {
  /// That of the first rollback; if there is none, the first from the fault's start on.
  Cause cause = Cause::none;
  bool rolled_back = false;
  std::int64_t spikes = 0;
};

Result train(Cause fault, unsigned seed) {
  std::mt19937 random(seed);
  auto const between = [&](double low, double high) {
    return low * std::pow(high / low, static_cast<double>(random()) * 0x1p-32);
  };
  double const rate = between(2e-3, 2e-2);
  auto const size = static_cast<int>(between(16, 64));
  keel::AnyScale scale = keel::HeadroomScale{};
  int start = static_cast<int>(between(150, 250));
  if (fault == Cause::scale_too_high)
    scale = keel::HeadroomScale{.initial = std::exp2(24 + seed % 8)};
  if (fault == Cause::underflow) scale = keel::StaticScale{.value = between(0x1p-18, 0x1p-14)};
  if (fault == Cause::scale_too_high || fault == Cause::underflow) start = 0;

  cases::Net net({.seed = seed, .stream = 16});
  keel::Optimizer opt{keel::Cpu{},
                      net.params,
                      keel::AdamW{.lr = rate},
                      scale,
                      keel::AnyOf{keel::SpikeGuard{}, keel::DivergenceGuard{}},
                      keel::Rollback{}};
  cases::Net::Matrix& victim = net.matrices()[random() % net.matrices().size()];
  std::size_t const element = random() % victim.weights.size();
  double const strength = between(1, 4);

  Result result;
  for (int step = 0; step < steps && !result.rolled_back; ++step) {
    cases::Batch batch = cases::Batch::of(std::int64_t{step} * size, size, seed);
    bool const now = step == start;
    if (now && fault == Cause::non_finite_loss)
      batch.inputs[element % 64] = static_cast<float>(-16000 * strength);
    if (now && fault == Cause::corrupt_weights) victim.weights[element] = std::nanf("");
    if (now && fault == Cause::loss_spike)
      for (std::int32_t& target : batch.targets) target = static_cast<std::int32_t>(random() % 8);
    if (step >= start && fault == Cause::divergence)
      opt.set_lr(0.3 * strength * std::min(step - start + 1, 50) / 50);
    float const loss = net.run(batch, opt.loss_scale());
    if (step >= start && fault == Cause::non_finite_gradient) victim.grads[element] = std::nanf("");
    if (now && fault == Cause::norm_spike) {
      for (cases::Net::Matrix& m : net.matrices())
        for (keel::half& grad : m.grads) grad *= static_cast<float>(6 + strength * 2);
    }

    keel::StepReport const report = opt.step(loss);
    result.rolled_back = report.action == keel::Action::roll_back;
    if (result.rolled_back || (step >= start && result.cause == Cause::none))
      result.cause = report.cause;
    result.spikes += report.cause == Cause::loss_spike || report.cause == Cause::norm_spike ? 1 : 0;
    // These do not last, and the healthy runs show what follows.
    if (step > start + 30 && fault != Cause::none && fault != Cause::divergence) break;
  }
  return result;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: diagnosis_study FIRST_SEED RUNS");
  auto const first = static_cast<unsigned>(std::stoul(argv[1]));
  auto const runs = static_cast<unsigned>(std::stoul(argv[2]));
  unsigned false_rollbacks = 0;
  unsigned right = 0;
  for (Cause const fault : faults) {
    std::map<Cause, int> found;
    std::int64_t spikes = 0;
    for (unsigned seed = first; seed < first + runs; ++seed) {
      Result const result = train(fault, seed);
      ++found[result.cause];
      spikes += result.spikes;
      if (fault == Cause::none) false_rollbacks += result.rolled_back ? 1 : 0;
      right += fault != Cause::none && result.cause == fault ? 1 : 0;
    }
    if (fault == Cause::none) {
      std::cout << "healthy: " << false_rollbacks << " of " << runs << " runs rolled back; "
                << spikes << " of " << runs * steps << " steps taken for spikes\n";
      continue;
    }
    std::cout << name_of(fault) << ':';
    for (auto const& [cause, count] : found) std::cout << ' ' << count << ' ' << name_of(cause);
    std::cout << '\n';
  }
  std::size_t const faulty = runs * (faults.size() - 1);
  std::cout << right << " of " << faulty << " faulty runs got the right cause\n";
  return runs > 0 && false_rollbacks == 0 && std::size_t{100} * right >= 95 * faulty ? 0 : 1;
} catch (std::exception const& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
