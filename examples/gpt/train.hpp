#pragma once

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <limits>
#include <optional>

#include "backward.hpp"
#include "progress.hpp"
#include "saving.hpp"

namespace gpt {

/// Runs this rank's passes of one update. Sample s is the tokens from s * sequence on, and its
/// targets are one further.
template <keel::Element T, Machine M, keel::Backend B, class... Storage>
void run_passes(Engine<B, T, Storage...>& engine, Backward<T, M>& model,
                TrainOptions const& options) {
  for (keel::MicroBatch const& batch : engine.micro_batches()) {
    Tokens inputs;
    Tokens targets;
    for (std::int64_t i = 0; i < batch.count; ++i) {
      auto const start = options.tokens.begin() + batch.sample(i) * options.sequence;
      inputs.insert(inputs.end(), start, start + options.sequence);
      targets.insert(targets.end(), start + 1, start + options.sequence + 1);
    }
    auto const pass = engine.begin(batch, std::ssize(targets));
    pass.finish(model(pass, inputs, targets));
  }
}

template <keel::Element T, Machine M, keel::Backend B, class... Storage>
void run_steps(Engine<B, T, Storage...>& engine, Backward<T, M>& model,
               TrainOptions const& options) {
  std::optional<Progress> progress;
  if (engine.rank() == 0) progress.emplace(options, engine.attempts());
  std::int64_t const last = std::min(options.steps, options.stop_after);
  std::int64_t saved = options.save == options.resume ? engine.attempts() : -1;
  try {
    while (engine.attempts() < last && !engine.done()) {
      run_passes(engine, model, options);
      if (progress) progress->add_tokens(engine.window().samples * options.sequence);
      if (stop_requested()) engine.request_stop();
      // Before a save or the end, all ranks wait to hear the verdict.
      std::int64_t const step = engine.attempts() + 1;
      bool const due = options.save_every > 0 && step % options.save_every == 0;
      due || step == last ? static_cast<void>(engine.step()) : engine.step_async();
      if (progress && progress->wants(step)) progress->note(engine.report());
      if (!due || engine.attempts() < step) continue;
      save(engine, engine.rank(), options);
      saved = step;
    }
    if (!engine.at_meeting()) {
      keel::Meeting const meeting = engine.meet();
      if (progress) std::printf("%s\n", to_string(meeting).c_str());
    }
  } catch (keel::TrainingError const& error) {
    if (progress) progress->note(error.report());
    throw;
  }
  if (saved != engine.attempts() || saved == 0) save(engine, engine.rank(), options);
  if (progress && engine.attempts() < options.steps)
    std::printf("stopped after step %" PRId64 " of %" PRId64 "\n", engine.attempts(),
                options.steps);
}

template <keel::Element T, Machine M, keel::RankGroup Comm, class... Storage>
void train_with(M& machine, Comm const& comm, TrainOptions const& options, Storage... storage) {
  auto const micro = static_cast<int>(options.batch.micro);
  Weights<T> weights(options.model, false, options.muon.has_value());
  Forward<T, M> forward(machine, options.model.config, weights, micro, options.sequence, true);
  Backward<T, M> model(forward, micro);

  // Divergence is always reported, but only --recover skips a finite step or goes back.
  keel::SpikeGuard spikes;
  if (!options.recover) spikes.warmup = std::numeric_limits<std::int64_t>::max();
  auto const engine_under = [&](keel::ShardingStrategy auto const& strategy) {
    return Engine<decltype(machine.backend()), T, Storage...>{
        machine.backend(), weights.params,     comm,
        strategy,          options.rule,       storage...,
        options.scale,     options.schedule,   options.clip,
        options.batch,     Guards{spikes, {}}, options.recover ? keel::Recovery{} : no_recovery};
  };
  auto engine =
      options.local_steps ? engine_under(*options.local_steps) : engine_under(options.sharding);

  if (engine.rank() == 0) {
    std::printf("%" PRId64 " parameters in %s, %zu tokens, %d rank(s)\n", weights.params.elements(),
                options.model.precision.c_str(), options.tokens.size(), engine.world());
    for (std::string const& note : options.notes) std::printf("%s\n", note.c_str());
    for (std::string const& warning : engine.warnings())
      std::printf("warning: %s\n", warning.c_str());
  }
  if (!resume(engine, engine.rank(), options))
    engine.initialize([&](keel::TensorInit const& tensor) { weights.fill(tensor); });
  run_steps(engine, model, options);
  std::uint64_t const digest = engine.digest();
  if (engine.rank() == 0) std::printf("weights %016" PRIx64 "\n", digest);
}

/// Each list of policies is an engine to compile, so plain bf16 shares those that have `Fp8`, and
/// only fp32 state has Muon.
template <keel::Element T, Machine M, keel::RankGroup Comm>
void train(M& machine, Comm const& comm, TrainOptions const& options) {
  if constexpr (!std::same_as<T, keel::bfloat16>) {
    train_with<T>(machine, comm, options, muon_groups(options.muon));
  } else if (options.state == "remainder") {
    train_with<T>(machine, comm, options, keel::RemainderState{});
  } else if (options.state == "stochastic") {
    train_with<T>(machine, comm, options, keel::StochasticState{.generator = options.random_bits});
  } else if (options.state == "int8") {
    train_with<T>(machine, comm, options, keel::Int8State{}, keel::Fp8{});
  } else {
    train_with<T>(machine, comm, options, keel::Fp8{}, muon_groups(options.muon));
  }
}

}  // namespace gpt
