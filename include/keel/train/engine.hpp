#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <keel/comm/single_rank.hpp>
#include <keel/train/cross_check.hpp>
#include <keel/train/detail/state/engine_state.hpp>
#include <keel/train/engine_memory.hpp>

namespace keel {

/// One evaluation batch's mean loss, and the valid tokens that it is the mean over.
struct BatchLoss {
  Number loss;
  std::int64_t tokens;
};

/// What `Engine::evaluate` found over all ranks' batches.
struct Evaluation {
  double loss;  ///< The token-weighted mean; 0 if there were no tokens.
  std::int64_t tokens;
};

/// An optimizer with a batch plan, accumulation, sharding and offload, on any number of ranks.
///
/// `Policies` are those of `Optimizer`, plus a communicator, a `ShardingStrategy` and a
/// `BatchSizePolicy`, which default to `SingleRank`, `Replicated` and `FixedAccumulation`. A member
/// that is *collective* must be called on every rank, in the same order.
template <Backend B, Element T, class... Policies>
class Engine {
  using Resolved = typename detail::Resolve<Policies...>::type;
  using Core = detail::EngineCore<B, detail::Native<T>, Resolved>;
  using Extras = detail::Extras<B, Policies...>;

 public:
  /// The update rule among the policies.
  using rule_type = typename Resolved::Rule;

  /// Collective. Allocates all that the engine needs, and gives every rank rank 0's borrowed
  /// weights.
  ///
  /// @throws std::invalid_argument on every rank, if any rank's tensors or policies are bad or
  /// differ.
  template <class... Settings>
  Engine(B backend, Parameters<T> const& params, Settings const&... settings)
      : core_(std::make_unique<Core>(
            backend, detail::communicator_for<B>(settings..., SingleRank{}), tensors_of(params),
            [&] { return detail::EngineSettings<Resolved>::from(tensors_of(params), settings...); },
            [&](typename Core::Parts& parts) {
              auto const bytes = [&] {
                return parts.updater.with_step([&](auto& step) {
                  detail::ShardPlan const& plan = parts.shards.plan;
                  return detail::snapshot_bytes<detail::Native<T>, Resolved>(
                      step.segments(), step.tensors(), step.groups(), !plan.shards_state(), plan.rank,
                      plan.world);
                });
              };
              extras_.build(parts.shards.comm.main(), &parts.records.own()->probe,
                            parts.updater.loss_scale_ptr(), bytes, settings...);
              return Extras::signature(settings...);
            })) {}

  /// Collective. Gives declared tensors their values, one at a time in declared order, so that the
  /// whole model is never in one place. Rank 0's values count, and masters keep their full
  /// precision.
  template <std::invocable<TensorInit const&> Fill>
  void initialize(Fill fill) {
    core_->initialize(std::move(fill));
  }

  /// Collective. After writing to borrowed weights: gives all ranks rank 0's, and resets their
  /// masters.
  void refresh_masters() { core_->refresh_masters(); }

  /// Takes this rank's borrowed tensors at the addresses of `params`, which must otherwise equal
  /// the first list, and keeps all state. Weights must have been copied there. Call it at any time:
  /// a pass reads the gradients that are bound when it finishes. May wait.
  void rebind(Parameters<T> const& params) { core_->rebind(tensors_of(params)); }

  // An update.

  /// This rank's share of the coming update. It may be empty.
  [[nodiscard]] std::vector<MicroBatch> micro_batches() const { return core_->window().share; }

  /// Starts a pass. `tokens` is the number of terms in its mean loss; with none, it is left out.
  Pass begin(MicroBatch const& batch, std::int64_t tokens) {
    extras_.set_micro_batch(tokens > 0 ? batch.index : -1);
    return core_->begin(batch, tokens);
  }

  /// The engine's `Probes`, or `NoProbes` if its policies have no `Probing`.
  [[nodiscard]] auto& probes() { return extras_.probes(); }

  /// Collective. Ends the update and moves on to the next samples, whether or not it is applied,
  /// unless they are to be retried. On CUDA, without offload or a recovery policy, it waits only
  /// for the step before.
  ///
  /// @throws TrainingError at the same step on every rank; CommError if a peer is lost.
  void step_async() {
    if constexpr (Extras::recovers) {
      if (!extras_.rescuer().enabled()) return core_->step_async();
      core_->require_idle("step");
      auto const state = [&] { return detail::engine_state(*core_); };
      updater().with_step([&](auto& step) { extras_.rescuer().before_step(step, state); });
      core_->step_async([&](detail::Progress<Resolved>& now, StepReport const& report) {
        updater().with_step(
            [&](auto& step) { extras_.rescuer().after_step(step, now, report, state); });
      });
    } else {
      core_->step_async();
    }
  }

  /// Collective. The same, but waits for this step and returns its report.
  StepReport step() {
    step_async();
    StepReport last = report();
    core_->hear(last);
    return last;
  }

  /// Collective. Takes a step, and repeats its verdict and this rank's update on a host copy, as
  /// `Optimizer::cross_check` does. Both start from the same sums and the same statistics.
  [[nodiscard]] std::vector<Difference> cross_check() {
    std::optional<detail::Reference<detail::Native<T>, Resolved>> reference;
    std::vector<Difference> found;
    updater().with_step([&](auto& live) {
      updater().watcher = {[&](detail::SharedFacts const& facts) {
                             reference.emplace(live).take(live.device(), facts);
                           },
                           [&] {
                             if (reference) found = reference->differences(live);
                           }};
    });
    try {
      step();
    } catch (...) {
      updater().watcher = {};
      throw;
    }
    updater().watcher = {};
    return found;
  }

  /// Waits for the last step. One rank may call it alone, so it never throws ahead of the others:
  /// until a step has raised a fatal verdict, it returns that verdict with `fatal` set.
  [[nodiscard]] StepReport report() const { return core_->report(); }

  /// Collective. Lets the run go on after a `TrainingError`.
  void clear_error() { core_->clear_error(); }

  /// Collective, between updates. Calls `forward(i, pass)` for each of this rank's `batches`, whose
  /// number may differ from rank to rank. Changes no training state.
  template <std::invocable<std::int64_t, Pass&> Forward>
  Evaluation evaluate(std::int64_t batches, Forward forward) {
    core_->require_between_steps("evaluate");
    core_->require_values("evaluate");
    extras_.set_micro_batch(-1);
    auto& [shards, records, store, runner, updater] = core_->parts();
    std::vector<std::int64_t> const counts = shards.comm.host_all_gather(batches);
    detail::check_at_least("the number of evaluation batches", std::ranges::min(counts), 0);
    shards.comm.main().zero(records.evaluation(), sizeof(detail::LossRecord));
    for (std::int64_t i = 0, rounds = std::ranges::max(counts); i < rounds; ++i) {
      runner.begin_evaluation();
      if (i < batches) {
        Pass pass(runner, updater.loss_scale_ptr(), false);
        BatchLoss const result = forward(i, pass);
        detail::check_at_least("an evaluation batch's tokens", result.tokens, 0);
        result.loss.check(shards.comm.main(), "the loss");
        records.add_loss(records.evaluation(), result.loss, result.tokens, 0, 0);
      }
      runner.end_evaluation();
    }
    detail::LossRecord total{};
    for (auto const& part :
         shards.comm.host_all_gather(detail::fetch(shards.comm.main(), records.evaluation()))) {
      total.merge(part);
    }
    return {total.mean(), static_cast<std::int64_t>(total.tokens)};
  }

  // Where the run is. These do not wait.

  [[nodiscard]] int rank() const { return core_->comm().rank(); }

  /// The number of ranks.
  [[nodiscard]] int world() const { return core_->comm().world(); }

  /// Steps taken, applied or not.
  [[nodiscard]] std::int64_t attempts() const { return core_->attempts(); }

  /// The coming update's samples, and this rank's share.
  [[nodiscard]] Window const& window() const { return core_->window(); }

  /// Whether the last epoch is over or a stop was requested. It turns true on all ranks at one
  /// step.
  [[nodiscard]] bool done() const { return window().samples == 0 || core_->stopping(); }

  /// Asks all ranks to stop; see `done`. Safe in a signal handler, and from any thread.
  void request_stop() noexcept { core_->request_stop(); }

  /// Things worth telling the user once, such as idle ranks. The same on every rank.
  [[nodiscard]] std::vector<std::string> const& warnings() const { return core_->warnings(); }

  /// The loss scale in the back end's memory, at an address that never changes.
  [[nodiscard]] float const* loss_scale_ptr() const { return updater().loss_scale_ptr(); }

  // These wait for the back end.

  /// The number by which to multiply the next loss. Waits.
  [[nodiscard]] float loss_scale() const { return core_->progress().outcome.next_loss_scale; }

  /// Steps applied. Waits.
  [[nodiscard]] std::int64_t updates() const { return core_->progress().outcome.updates; }

  /// Collective. A host copy of a tensor's full-precision weights, on every rank.
  [[nodiscard]] std::vector<float> master(std::string_view name) const {
    core_->require_between_steps("master");
    return updater().with_step([&](auto& step) {
      return read_tensor(shards(), step, shards().tensors.index_of(name), detail::Field::weights());
    });
  }

  /// Collective. The same for one of a tensor's slots.
  [[nodiscard]] std::vector<float> slot(std::string_view name, int index) const {
    core_->require_between_steps("slot");
    std::size_t const tensor = shards().tensors.index_of(name);
    return updater().with_step([&](auto& step) {
      step.groups().check_slot(name, tensor, index);
      return read_tensor(shards(), step, tensor, detail::Field{index});
    });
  }

  /// Collective. A 64-bit hash of all master weights by their position in the model, which no world
  /// size or stage changes. Frozen tensors are left out.
  [[nodiscard]] std::uint64_t digest() const {
    core_->require_between_steps("digest");
    return updater().with_step(
        [&](auto& step) { return detail::master_digest<detail::Native<T>>(shards(), step); });
  }

  // Settings.

  /// As `Optimizer::set_lr`. Give every rank the same value.
  void set_lr(Number lr) {
    lr.check(core_->comm().main(), "set_lr's rate");
    updater().set_rate(lr);
  }

  /// As `Optimizer::set_group`. Give every rank the same settings.
  void set_group(std::string_view name, rule_type const& rule) {
    updater().with_step([&](auto& step) { step.set_group(name, rule); });
  }

 private:
  [[nodiscard]] auto& updater() const { return core_->parts().updater; }
  [[nodiscard]] detail::ShardedModel<B> const& shards() const { return core_->parts().shards; }

  friend std::unique_ptr<detail::RunState> run_state(Engine& engine) {
    engine.core_->require_between_steps("saving or loading");
    return detail::engine_state(*engine.core_);
  }

  Extras extras_;  // Before the core, whose construction builds it.
  std::unique_ptr<Core> core_;
};

template <Backend B, Element T, class... Settings>
Engine(B, Parameters<T> const&, Settings...) -> Engine<B, T, Settings...>;

}  // namespace keel
