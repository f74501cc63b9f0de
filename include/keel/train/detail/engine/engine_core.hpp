#pragma once

#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <keel/comm/detail/agreement.hpp>
#include <keel/train/detail/engine/engine_settings.hpp>
#include <keel/train/detail/engine/pass_runner.hpp>
#include <keel/train/detail/engine/updater.hpp>
#include <keel/train/detail/step/signature.hpp>
#include <keel/train/shard_io.hpp>

namespace keel::detail {

/// The parts of an engine, and the order of its windows and rounds.
template <Backend B, Element T, PolicySet P>
class EngineCore {
 public:
  struct Parts {
    ShardedModel<B> shards;
    RecordExchange<B> records;
    WeightStore<B, T> store;
    PassRunner<B, T> runner;
    Updater<B, T, P> updater;

    Parts(ProcessGroup<B>& comm, TensorList const& tensors, EngineSettings<P> const& settings)
        : shards(comm, tensors, settings.sharding),
          records(comm),
          store(shards),
          runner(shards, records, store),
          updater(shards, records, store, settings.policies) {}
    Parts(Parts const&) = delete;
    Parts& operator=(Parts const&) = delete;
    ~Parts() { shards.comm.abandon(); }
  };

  /// A fault on any rank, from a bad setting to a lack of memory, is raised on all. That covers
  /// `complete`, which builds the owner's own parts and returns their settings.
  template <Communicator<B> C, std::invocable MakeSettings, std::invocable<Parts&> Complete>
  EngineCore(B backend, C const& communicator, TensorList const& tensors,
             MakeSettings make_settings, Complete complete)
      : comm_(backend, communicator) {
    std::string lines;
    succeed_together(comm_, [&] {
      EngineSettings<P> settings = make_settings();
      lines = signature(settings.policies) + signature(settings.policies.groups) +
              describe(settings.sharding) + settings.batch_size.describe() + signature(tensors);
      if constexpr (std::same_as<B, Cpu>) settings.sharding.offload = false;
      check_borrowed(tensors);
      for (Tensor const& tensor : tensors.all()) needs_values_ = needs_values_ || tensor.declared;
      batch_size_ = settings.batch_size;
      parts_ = std::make_unique<Parts>(comm_, tensors, settings);
      lines += complete(*parts_);
      plan(0);
    });
    require_agreement(comm_, lines);
    refresh_masters();
  }

  [[nodiscard]] ProcessGroup<B>& comm() { return comm_; }
  [[nodiscard]] Parts& parts() const { return *parts_; }
  [[nodiscard]] Window const& window() const { return window_; }
  [[nodiscard]] std::int64_t attempts() const { return attempts_; }
  [[nodiscard]] Dataset const& data() const { return batch_size_.data; }
  [[nodiscard]] bool stopping() const { return stopping_; }
  [[nodiscard]] std::vector<std::string> const& warnings() const { return warnings_; }

  void request_stop() noexcept { stop_requested_.store(true); }

  template <std::invocable<TensorInit const&> Fill>
  void initialize(Fill fill) {
    require_between_steps("initialize");
    std::vector<TensorSlices> const shares = parts_->updater.with_step(
        [&](auto& step) { return slices_by_tensor(parts_->shards, step); });
    for (std::size_t index = 0; index < shares.size(); ++index) {
      Tensor const& tensor = parts_->shards.tensors.all()[index];
      if (!tensor.declared) continue;
      std::vector<float> values(static_cast<std::size_t>(tensor.count));
      succeed_together(comm_, [&] { fill(TensorInit{tensor.name, tensor.shape, values}); });
      comm_.host_broadcast(std::span(values), 0);
      // Under offload, the last weights may still be on their way out.
      comm_.main().synchronize();
      parts_->updater.with_step(
          [&](auto& step) { write_tensor(comm_.main(), step, tensor, shares[index], values); });
    }
    parts_->store.invalidate();
    needs_values_ = false;
  }

  void refresh_masters() {
    require_between_steps("refresh_masters");
    parts_->updater.with_step([&](auto& step) {
      step.note_load();  // Also on a rank that holds no part of those weights.
      adopt_borrowed(parts_->shards, step);
    });
  }

  void rebind(TensorList const& moved) {
    TensorList const& tensors = parts_->shards.tensors;
    tensors.check_same_model(moved);
    for (std::size_t i = 0; Tensor const& is : moved.all()) {
      DType const was = tensors.all()[i++].grad_type;
      if (is.grad_type == was) continue;
      refuse("the gradient of '", is.name, "' is now ", name_of(is.grad_type),
             ", but the engine's buckets are laid out for ", name_of(was));
    }
    check_borrowed(moved);
    comm_.join();  // Side work may still read the old tables.
    parts_->shards.rebind(moved);
    parts_->updater.rebind();
  }

  Pass begin(MicroBatch const& batch, std::int64_t tokens) {
    require_idle("begin");
    std::int64_t const round = batch.index / comm_.world();
    if (round < round_ || round >= std::ssize(window_.share) ||
        window_.share[static_cast<std::size_t>(round)].first != batch.first) {
      refuse("micro-batch ", batch.index, " at position ", batch.first,
             " is not one of this rank's that are still to run in this update");
    }
    if (tokens < 0 || tokens > max_tokens) {
      refuse("a micro-batch's valid tokens must be between 0 and 2^24, but are ", tokens);
    }
    idle_until(round);
    parts_->runner.begin_round(round_++, window_.rounds, tokens, batch.count);
    return {parts_->runner, parts_->updater.loss_scale_ptr(), true};
  }

  /// Given a `rescue`, waits for the step and lets it amend the verdict before any rank acts on it.
  template <class Rescue = std::nullptr_t>
    requires std::same_as<Rescue, std::nullptr_t> ||
             std::invocable<Rescue, Progress<P>&, StepReport const&>
  void step_async([[maybe_unused]] Rescue rescue = nullptr) {
    constexpr bool rescues = !std::same_as<Rescue, std::nullptr_t>;
    require_idle("step");
    if (window_.samples == 0)
      refuse("the last epoch is over, so there is no step to take; see done()");
    idle_until(window_.rounds);
    parts_->runner.end_window();

    StepRecord* const record = parts_->records.own();
    if (stop_requested_.load()) comm_.main().store(&record->stop, std::uint64_t{1});
    if (std::int64_t const every = parts_->shards.plan.digest_every;
        every > 0 && attempts_ % every == 0) {
      comm_.main().elementwise(parts_->shards.arrays.replica.table, Checksum<T>{},
                               &record->replica);
    }
    std::optional<Progress<P>> verdict = parts_->updater.step(window_.first, rescues);
    if constexpr (rescues) {
      if (verdict) rescue(*verdict, describe_step(*verdict));
      if (verdict && (verdict->outcome.action != Action::none || verdict->outcome.tries > 1))
        parts_->updater.restart();
    }
    // A step that was queued behind a fatal one has done nothing, so it takes no samples.
    bool const again =
        verdict && (verdict->outcome.action == Action::retry ||
                    (verdict->outcome.fatal && verdict->outcome.attempts <= attempts_));
    attempts_ += again ? 0 : 1;
    plan(again ? window_.first : window_.end());
    if (verdict) hear(describe_step(*verdict));
  }

  /// Waits for the last step.
  [[nodiscard]] StepReport report() {
    if (error_) throw TrainingError(*error_);
    return describe_step(progress());
  }

  [[nodiscard]] Progress<P> progress() {
    Progress<P> const latest =
        parts_->updater.with_step([](auto& step) { return step.progress(); });
    comm_.check();
    return latest;
  }

  /// Acts on a verdict, which every rank must hear at the same point.
  void hear(StepReport const& report) {
    stopping_ = report.stop;
    if (!report.fatal) return;
    error_ = report;
    throw TrainingError(report);
  }

  void clear_error() {
    parts_->updater.with_step([](auto& step) { step.clear_error(); });
    parts_->updater.restart();
    error_.reset();
  }

  /// Follows the step's progress, which has just been loaded.
  void resume(std::int64_t position, std::uint64_t seed) {
    parts_->updater.restart();
    error_.reset();
    stopping_ = false;
    attempts_ = progress().finished();
    batch_size_.data.seed = seed;
    plan(position);
  }

  /// Follows a change to this rank's shares of the weights.
  void publish(bool complete) {
    parts_->store.invalidate();
    parts_->store.distribute_all();
    needs_values_ = needs_values_ && !complete;
  }

  [[nodiscard]] std::string describe_plan() const {
    // The seed is state, which a checkpoint brings with it.
    AnyBatchSize unseeded = batch_size_;
    unseeded.data.seed = 0;
    return describe(Sharding{parts_->shards.plan}) + unseeded.describe();
  }

  void require_idle(char const* call) const {
    if (error_) throw TrainingError(*error_);
    require_values(call);
    if (parts_->runner.running()) refuse(call, " was called before the last pass was finished");
  }

  void require_between_steps(char const* call) const {
    if (round_ > 0 || parts_->runner.running()) {
      refuse(call, " was called in the middle of an update; call it after step");
    }
  }

  void require_values(char const* call) const {
    if (needs_values_)
      refuse(call, " was called before initialize gave the declared tensors their values");
  }

 private:
  /// Token counts are floats in the accumulation, where they have to be exact.
  static constexpr std::int64_t max_tokens = 1 << 24;

  void check_borrowed(TensorList const& tensors) const {
    for (Tensor const& tensor : tensors.all()) {
      comm_.main().check(tensor.weight_region());
      comm_.main().check(tensor.grad_region());
    }
  }

  [[nodiscard]] StepReport describe_step(Progress<P> const& progress) {
    StepReport report =
        parts_->updater.with_step([&](auto& step) { return step.describe(progress); });
    if (report.micro_batch < 0) return report;
    for (MicroBatch const& batch :
         cut_window(batch_size_, report.position, comm_.world(), report.rank).share) {
      for (std::int64_t i = 0; batch.index == report.micro_batch && i < batch.count; ++i)
        report.suspect_samples.push_back(batch.sample(i));
    }
    return report;
  }

  void idle_until(std::int64_t round) {
    for (; round_ < round; ++round_) {
      parts_->runner.begin_round(round_, window_.rounds, 0, 0);
      parts_->runner.finish(0.0);
    }
  }

  void plan(std::int64_t position) {
    window_ = cut_window(batch_size_, position, comm_.world(), comm_.rank());
    round_ = 0;
    // A plan whose windows vary would otherwise warn at every step.
    if (!warnings_.empty() || (position > 0 && window_.rounds > 1)) return;
    if (std::string warning = idle_warning(window_, comm_.world()); !warning.empty()) {
      warnings_.push_back(std::move(warning));
    }
  }

  ProcessGroup<B> comm_;
  AnyBatchSize batch_size_ = FixedAccumulation{};
  std::unique_ptr<Parts> parts_;
  Window window_;
  std::int64_t round_ = 0;
  std::int64_t attempts_ = 0;
  bool needs_values_ = false;
  bool stopping_ = false;
  std::optional<StepReport> error_;
  std::vector<std::string> warnings_;
  std::atomic<bool> stop_requested_ = false;
  static_assert(std::atomic<bool>::is_always_lock_free);
};

}  // namespace keel::detail
