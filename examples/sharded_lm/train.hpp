#pragma once

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <string>

#include "../common/flags.hpp"
#include "../common/input.hpp"
#include "model.hpp"

namespace examples {

inline constexpr char const* summary =
    "Trains a small language model on any number of ranks: [mpirun -n RANKS] sharded_lm --text "
    "FILE";
inline constexpr Flag own_flags[] = {
    {"--text", "FILE", "any file, read as bytes"},
    {"--steps", "N", "updates (100)"},
    {"--precision", "fp16|bf16", "(fp16)"},
    {"--global-batch", "B", "samples an update, on all ranks together (32)"},
    {"--micro-batch", "b", "samples a pass (2)"}};

template <keel::Element T, Machine M, keel::RankGroup Comm>
void train(Comm const& comm, Flags const& flags) {
  auto const path = flags.text("--text");
  int const steps = flags.integer("--steps", 100, 1);
  int const global_batch = flags.integer("--global-batch", 32, 1);
  int const micro_batch = flags.integer("--micro-batch", 2, 1, 1 << 16);
  keel::Sharding const sharding = sharding_options(flags);
  if (!path) throw std::runtime_error("--text is needed; see --help");
  auto const text = read_text(*path, context + 1);

  M machine;
  ShardedModel<T, M> model(machine, text, micro_batch);
  keel::AnyScale scale;
  if constexpr (std::same_as<T, keel::half>) scale = keel::HeadroomScale{.initial = 4096};
  keel::Engine engine{machine.backend(),
                      model.params,
                      comm,
                      sharding,
                      scale,
                      keel::AdamW{.lr = 3e-3, .beta2 = 0.95},
                      keel::ClipNorm{.max_norm = 1},
                      keel::LockedGlobalBatch{global_batch, micro_batch, samples_of(text)}};
  engine.initialize([&](keel::TensorInit const& tensor) { model.fill(tensor); });

  std::ostream out(engine.rank() == 0 ? std::cout.rdbuf() : nullptr);
  for (std::string const& warning : engine.warnings()) out << "warning: " << warning << '\n';
  while (engine.attempts() < steps) {
    for (keel::MicroBatch const& batch : engine.micro_batches()) {
      auto const pass = engine.begin(batch, model.valid_tokens(batch));
      pass.finish(model(pass, batch));
    }
    engine.step_async();
    if (engine.attempts() % std::max(steps / 10, 1) == 0)
      out << engine.report() << '\n' << std::flush;
  }

  auto const next =
      keel::plan_window(keel::LockedGlobalBatch{global_batch, micro_batch, samples_of(text)},
                        engine.window().first, engine.world(), engine.rank())
          .share;
  keel::Evaluation const result =
      engine.evaluate(std::ssize(next), [&](std::int64_t i, keel::Pass& pass) {
        keel::MicroBatch const& batch = next[static_cast<std::size_t>(i)];
        return keel::BatchLoss{model(pass, batch), model.valid_tokens(batch)};
      });
  out << "loss on the next " << result.tokens << " tokens: " << result.loss << '\n';
  out << "weights " << std::hex << std::setw(16) << std::setfill('0') << engine.digest() << '\n';
}

template <Machine M, keel::RankGroup Comm>
int run(Comm const& comm, int argc, char** argv) {
  Flags const flags(argc, argv, summary, {own_flags, sharding_flags});
  if (flags.help) {
    if (comm.rank() == 0) std::cout << *flags.help;
  } else if (flags.choice("--precision") == "fp16") {
    train<keel::half, M>(comm, flags);
  } else {
    train<keel::bfloat16, M>(comm, flags);
  }
  return 0;
}

}  // namespace examples
