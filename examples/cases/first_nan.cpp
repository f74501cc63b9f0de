// An infinity at a LayerNorm's input, and then NaN far from it: one sample with a huge feature.

#include <algorithm>
#include <cmath>

#include <keel/keel.hpp>

#include "net.hpp"
#include "verdict.hpp"

namespace {

constexpr int steps = 200;
constexpr int bad_step = 120;
constexpr float stream = 64;
constexpr float rate = 0.1F;

cases::Batch batch(std::int64_t step) {
  cases::Batch samples = cases::Batch::of(32 * step);
  if (step == bad_step) samples.inputs[100] = -30000;  // It fits fp16, but its products do not.
  return samples;
}

std::int64_t bad_weights(cases::Net& net) {
  std::int64_t count = 0;
  for (cases::Net::Matrix const& m : net.matrices())
    count += std::ranges::count_if(m.weights, [](float w) { return !std::isfinite(w); });
  return count;
}

/// An update that checks nothing, in a loop that looks at the loss now and then.
bool spreads_to_every_weight() {
  cases::Net net({.stream = stream});
  float loss = 0;
  for (int step = 1; step <= steps; ++step) {
    loss = net.run(batch(step), 1);
    for (cases::Net::Matrix& m : net.matrices())
      for (std::size_t i = 0; i < m.weights.size(); ++i) m.weights[i] -= rate * m.grads[i];
    if (step % 50 == 0)
      std::cout << "step " << step << ": the log-softmax gives a loss of " << loss << '\n';
  }
  std::cout << bad_weights(net) << " of " << net.params.elements() << " weights are NaN.\n";
  return std::isnan(loss) && bad_weights(net) > 0;
}

bool names_the_first() {
  cases::Net net({.stream = stream});
  keel::Optimizer opt{keel::Cpu{}, net.params, keel::Sgd{.lr = rate}, keel::Probing{}};
  net.watch(opt.probes());
  bool named = false;
  for (int step = 1; step <= steps; ++step) {
    keel::StepReport const report = opt.step(net.run(batch(step), 1));
    if (report.applied()) continue;
    std::cout << report << '\n';
    named = step == bad_step && report.probe == "block0.ln.in";
  }
  bool const clean = bad_weights(net) == 0 && opt.updates() == steps - 1;
  std::cout << opt.report() << "\n\n";

  // Is it the back end?
  std::vector<keel::Difference> const differences = opt.cross_check(net.run(batch(0), 1));
  std::cout << "The back end and the plain reference differ in " << differences.size()
            << " place(s).\n\n";

  std::cout << "Now something writes NaN into a weight.\n";
  net.matrices()[3].weights[77] = std::nanf("");
  try {
    opt.step(net.run(batch(1), 1));
  } catch (keel::TrainingError const& error) {
    keel::StepReport const& report = error.report();
    std::cout << report << '\n';
    return named && clean && differences.empty() && report.tensor == "block1.up.weight" &&
           report.index == 77 && bad_weights(net) == 1;
  }
  return false;
}

}  // namespace

int main() { return cases::judge(spreads_to_every_weight, names_the_first); }
