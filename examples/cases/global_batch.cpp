// The global batch follows the cluster: one epoch on 64 ranks and on more. A plan is a pure
// function, so this one process plays every rank in turn.

#include <map>

#include <keel/keel.hpp>

#include "net.hpp"
#include "verdict.hpp"

namespace {

constexpr keel::Dataset data{.size = 30720, .epochs = 1};

/// Returns the loss on held-out samples after the epoch.
template <keel::BatchSizePolicy Policy>
float train(Policy const& policy, int world) {
  cases::Net net;
  keel::Optimizer opt{keel::Cpu{}, net.params, keel::AdamW{.lr = 5e-3},
                      keel::StaticScale{.value = 1024}};
  for (std::int64_t position = 0; position < data.size;) {
    std::map<std::int64_t, keel::MicroBatch> taken;
    for (int rank = 0; rank < world; ++rank) {
      for (keel::MicroBatch const& micro : keel::plan_window(policy, position, world, rank).share)
        taken.emplace(micro.index, micro);
    }
    cases::Batch batch;
    for (auto const& [index, micro] : taken) batch.append(cases::Batch::of(micro.sample(0), 1));
    opt.step(net.run(batch, opt.loss_scale()));
    position += std::ssize(taken);
  }
  float const loss = net.run(cases::Batch::of(0, 1024, 1), 1);
  keel::Window const window = keel::plan_window(policy, 0, world);
  std::cout << world << " ranks: a global batch of " << window.samples << ", " << opt.updates()
            << " updates, loss " << loss << '\n';
  if (std::string const warning = idle_warning(window, world); !warning.empty())
    std::cout << "  warning: " << warning << '\n';
  return loss;
}

bool follows_the_cluster() {
  keel::FixedAccumulation const policy{.steps = 8, .micro = 1, .data = data};
  float const small_cluster = train(policy, 64);
  return train(policy, 128) > 1.1 * small_cluster;
}

bool stays_locked() {
  keel::LockedGlobalBatch const policy{.samples = 512, .micro = 1, .data = data};
  float const loss = train(policy, 64);
  return train(policy, 96) == loss && train(policy, 128) == loss && train(policy, 1024) == loss &&
         !idle_warning(keel::plan_window(policy, 0, 1024), 1024).empty();
}

}  // namespace

int main() { return cases::judge(follows_the_cluster, stays_locked); }
