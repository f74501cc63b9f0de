// The loss climbs, and then the scale collapses: a peak learning rate that is too high.
// Given a file name, it writes the rescued run's log there.

#include <optional>
#include <utility>

#include <keel/io/step_log.hpp>
#include <keel/keel.hpp>
#include <keel/policy/any.hpp>

#include "net.hpp"
#include "verdict.hpp"

namespace {

using Guards = keel::AnyOf<keel::SpikeGuard, keel::DivergenceGuard>;

constexpr int steps = 1200;
constexpr float stream = 0.5F;
constexpr keel::AdamW rule{.lr = 3, .weight_decay = 0};
constexpr keel::PolynomialDecay schedule{.warmup = 900, .total = steps};

float run(cases::Net& net, std::int64_t step, float scale) {
  return net.run(cases::Batch::of(128 * step, 128), scale);
}

/// Nothing watches the loss, so the first word of trouble comes from the scaler.
bool collapses(char const* name, keel::AnyClip const& clip, bool show_losses = false) {
  cases::Net net({.stream = stream});
  keel::Optimizer opt{keel::Cpu{}, net.params, rule, schedule, keel::FairseqScale{.initial = 128},
                      clip};
  double mean = 0;
  int clipped = 0;
  try {
    for (int step = 1; step <= steps; ++step) {
      mean += run(net, step, opt.loss_scale()) / 50;
      if (opt.step().clip_factor < 1) ++clipped;
      if (show_losses && step % 50 == 0)
        std::cout << "step " << step << ": loss " << std::exchange(mean, 0) << '\n';
    }
  } catch (keel::TrainingError const& error) {
    std::cout << name << ": the minimum loss scale is reached at step " << error.report().attempts
              << ", after " << clipped << " clipped steps\n";
    return true;
  }
  std::cout << name << ": the run reaches its end\n";
  return false;
}

/// No clip mends it: Adam's steps follow the rate, however small the gradients are made.
bool climbs_and_collapses() {
  return collapses("No clip", {}, true) && collapses("ClipNorm", keel::ClipNorm{}) &&
         collapses("ZClip", keel::ZClip{}) &&
         collapses("ZClip with no fixed clip", keel::ZClip{.max_norm = 1e30});
}

bool is_flagged_and_rescued(std::optional<keel::StepLog> log) {
  cases::Net net({.stream = stream});
  keel::Optimizer opt{keel::Cpu{},
                      net.params,
                      rule,
                      schedule,
                      keel::HeadroomScale{},
                      Guards{},
                      keel::Rollback{.lr_factor = 0.25}};
  cases::Batch const held_out = cases::Batch::of(0, 1024, 1);
  float const before = net.run(held_out, 1);
  bool flagged = false;
  for (int step = 1; step <= steps; ++step) {
    keel::StepReport const report = opt.step(run(net, step, opt.loss_scale()));
    if (log) log->write(report);
    if (report.action != keel::Action::roll_back) continue;
    std::cout << report << '\n';
    flagged = flagged || report.cause == keel::Cause::divergence;
  }
  float const after = net.run(held_out, 1);
  std::cout << "The run reached its end: loss " << before << " -> " << after << ".\n";
  return flagged && after < before / 2;
}

}  // namespace

int main(int argc, char** argv) {
  return cases::judge(climbs_and_collapses, [&] {
    return is_flagged_and_rescued(argc > 1 ? std::optional<keel::StepLog>(argv[1]) : std::nullopt);
  });
}
