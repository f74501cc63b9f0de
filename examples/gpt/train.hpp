#pragma once

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <optional>

#include "backward.hpp"
#include "progress.hpp"

namespace gpt {

template <keel::Element T, Machine M, keel::RankGroup Comm>
void train(M& machine, Comm const& comm, TrainOptions const& options) {
  int const length = options.sequence;
  Weights<T> weights(options.model, false);
  Forward<T, M> forward(machine, options.model.config, weights, options.micro_batch, length, true);
  Backward<T, M> model(forward, options.micro_batch);

  keel::AnyScale scale;
  if constexpr (std::same_as<T, keel::half>)
    scale = keel::DynamicScale{.initial = 4096, .window = 200};
  keel::AnySchedule schedule;
  if (options.cosine) {
    schedule = keel::CosineDecay{.warmup = options.steps / 10,
                                 .total = std::max(options.steps, 1),
                                 .floor = 0.1,
                                 .start = 0.1};
  }
  // Sample s is the tokens from s * length on, and its targets are one further.
  keel::Dataset const data{.size = (std::ssize(options.tokens) - 1) / length,
                           .shuffle = options.shuffle,
                           .seed = static_cast<std::uint64_t>(options.model.seed)};
  Engine<decltype(machine.backend()), T> engine{
      machine.backend(),
      weights.params,
      comm,
      options.sharding,
      scale,
      schedule,
      keel::ClipNorm{.max_norm = 1},
      keel::AdamW{.lr = options.lr, .beta2 = 0.95, .weight_decay = 0.1},
      keel::LockedGlobalBatch{options.global_batch, options.micro_batch, data}};
  engine.initialize([&](keel::TensorInit const& tensor) { weights.fill(tensor); });

  std::optional<Progress> progress;
  if (engine.rank() == 0) {
    std::printf("%" PRId64 " parameters in %s, %zu tokens, %d rank(s)\n", weights.params.elements(),
                options.model.precision.c_str(), options.tokens.size(), engine.world());
    for (std::string const& warning : engine.warnings())
      std::printf("warning: %s\n", warning.c_str());
    progress.emplace(options);
  }
  while (engine.attempts() < options.steps) {
    for (keel::MicroBatch const& batch : engine.micro_batches()) {
      Tokens inputs;
      Tokens targets;
      for (std::int64_t i = 0; i < batch.count; ++i) {
        auto const start = options.tokens.begin() + batch.sample(i) * length;
        inputs.insert(inputs.end(), start, start + length);
        targets.insert(targets.end(), start + 1, start + length + 1);
      }
      auto const pass = engine.begin(batch, std::ssize(targets));
      pass.finish(model(pass, inputs, targets));
    }
    if (progress) progress->add_tokens(engine.window().samples * length);
    // The last step waits, so that all ranks hear its verdict.
    engine.attempts() + 1 < options.steps ? engine.step_async() : static_cast<void>(engine.step());
    if (progress && progress->wants(engine.attempts())) progress->note(engine.report());
  }
  std::uint64_t const digest = engine.digest();
  if (engine.rank() == 0) std::printf("weights %016" PRIx64 "\n", digest);
}

}  // namespace gpt
