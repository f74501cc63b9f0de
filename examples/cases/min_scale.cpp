// "Current loss scale already at minimum": a model whose activations outgrow fp16.

#include <keel/keel.hpp>

#include "net.hpp"
#include "verdict.hpp"

namespace {

using Optimizer = keel::Optimizer<keel::Cpu, keel::half, keel::AnyScale, keel::Probing>;

constexpr int steps = 400;
constexpr float stream = 8192;
constexpr keel::AdamW rule{.lr = 5e-3};
constexpr keel::DeepSpeedScale deepspeed{
    .initial = 65536, .window = 1000, .hysteresis = 2, .floor = 1};

cases::Batch batch(std::int64_t step) { return cases::Batch::of(32 * step); }

/// The scaler sees one bit, so it answers a failed forward pass by lowering the scale.
bool dies_at_the_minimum() {
  cases::Net net({.stream = stream});
  Optimizer opt{keel::Cpu{}, net.params, rule, deepspeed};
  try {
    for (int step = 0; step < steps; ++step) {
      net.run(batch(step), opt.loss_scale());
      opt.step();
    }
  } catch (keel::TrainingError const& error) {
    keel::StepReport const& last = error.report();
    std::cout << "The scale fell from 65536 to " << last.loss_scale
              << ", and the run ended at step " << last.attempts << ".\n";
    return last.loss_scale == 1;
  }
  return false;
}

/// The same run, with the loss given to the step and with probes.
bool blames_the_forward_pass() {
  cases::Net net({.stream = stream});
  Optimizer opt{keel::Cpu{}, net.params, rule, deepspeed};
  net.watch(opt.probes());
  for (int step = 0; step < steps; ++step) {
    keel::StepReport const report = opt.step(net.run(batch(step), opt.loss_scale()));
    if (report.cause != keel::Cause::non_finite_loss) continue;
    std::cout << report << '\n' << remedy(report) << "\n\n";
    return !report.probe.empty() && report.next_loss_scale == report.loss_scale;
  }
  return false;
}

/// A short run with wide activations shows which cannot be narrow.
std::set<std::string> audit() {
  cases::Net net({.stream = stream, .all_fp32 = true});
  Optimizer opt{keel::Cpu{}, net.params, rule};
  net.watch(opt.probes());
  for (int step = 0; step < steps / 8; ++step) opt.step(net.run(batch(step), 1));

  std::vector<keel::ProbeRange> const ranges = opt.probes().ranges();
  std::set<std::string> names;
  // Activations go on growing after the audit ends, so it asks for room.
  for (keel::Misfit const& misfit : keel::audit_fp16(ranges, 4)) {
    std::cout << "audit: " << misfit << '\n';
    names.insert(misfit.range.name);
  }
  std::cout << names.size() << " of " << ranges.size() << " tensors are to be held in fp32.\n\n";
  return names;
}

bool trains_in_fp16(std::set<std::string> const& in_fp32) {
  cases::Net net({.stream = stream, .in_fp32 = in_fp32});
  Optimizer opt{keel::Cpu{}, net.params, rule, keel::HeadroomScale{}};
  cases::Batch const held_out = cases::Batch::of(0, 1024, 1);
  float const before = net.run(held_out, 1);
  for (int step = 0; step < steps; ++step) opt.step(net.run(batch(step), opt.loss_scale()));
  float const after = net.run(held_out, 1);
  std::cout << "In fp16 but for those: " << opt.updates() << " of " << steps
            << " steps applied, loss " << before << " -> " << after << ".\n";
  return opt.report().skips <= 2 && after < before / 2;
}

}  // namespace

int main() {
  return cases::judge(dies_at_the_minimum,
                      [] { return blames_the_forward_pass() && trains_in_fp16(audit()); });
}
