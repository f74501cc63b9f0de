#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <keel/cpu/detail/streams.hpp>
#include <keel/ops/call.hpp>
#include <keel/train/detail/sharding/peer_exchange.hpp>
#include <keel/train/detail/sharding/weight_store.hpp>
#include <keel/train/detail/sharding/whole_tensors.hpp>
#include <keel/train/detail/step/record_exchange.hpp>
#include <keel/train/detail/step/step.hpp>

namespace keel::detail {

/// An engine lays the fp8 copies out itself, where they can be gathered.
inline StepSettings for_engine(StepSettings settings, ShardLayout const& layout,
                               ShardPlan const& plan) {
  settings.borrows_copies = true;
  settings.peers = peers_of(layout, plan, settings.has_transform());
  return settings;
}

/// What one verdict is about.
struct Samples {
  std::int64_t first;  ///< The position of its window.
  std::int64_t samples;
};

/// Takes a window's sums through verdict and update, on the back end or, under offload, on the
/// host.
template <Backend B, Element T>
class StepRunner {
 public:
  /// The pinned bytes through which the host learns of a step.
  static std::size_t pinned_bytes(TensorList const& tensors) {
    return sizeof(HostCopies) + bytes_of<CastCounts>(tensors.scales()) +
           tensors.all().size() * sizeof(float);
  }

  /// Under offload, `parts` are the host's.
  StepRunner(ShardedModel<B> const& model, RecordExchange<B> const& records,
             WeightStore<B, T>& store, StepParts parts, StepSettings const& settings)
      : model_(model),
        comm_(model.comm),
        records_(records),
        store_(store),
        pinned_(comm_.main(), pinned_bytes(model.tensors), Lifetime::pinned),
        step_(with_exchange(std::move(parts)), for_engine(settings, model.layout, model.plan),
              model.tensors, segments(), -1) {
    restart();
  }

  [[nodiscard]] Step& step() { return step_; }

  [[nodiscard]] float const* loss_scale_ptr() const {
    return offloaded() ? model_.arrays.loss_scale : step_.loss_scale_ptr();
  }

  /// The delayed scales, where the model reads them.
  [[nodiscard]] TensorScale* scales() const {
    return offloaded() ? model_.arrays.scales : fp8().scales;
  }

  /// Collective. Follows a change to the weights.
  void refresh_copies() {
    if (!step_.has_fp8()) return;
    comm_.main().synchronize();  // Under offload, the last copies may still be on their way out.
    step_.refresh_copies([&] {
      std::vector<CastCounts> counts = fetch(step_.memory(), fp8().counts, fp8().weights);
      if (model_.plan.shards_state()) merge_over_ranks(comm_, std::span(counts));
      step_.memory().upload(fp8().counts, counts.data(), bytes_of<CastCounts>(fp8().weights));
    });
    send_copies();
  }

  /// Collective.
  void set_scale_histories(Counters const& saved) {
    if (fp8().size == 0) return;
    comm_.main().synchronize();
    step_.set_scale_histories(saved);
    send_copies();
  }

  /// Follows the model's `rebind`.
  void rebind() { step_.rebind(model_.tensors, segments()); }

  void set_rate(Number rate) {
    float const* const on_device = offloaded() ? rate.address : nullptr;
    if (on_device != nullptr) rate = &copies()->rate;
    step_.set_rate(rate);
    device_rate_ = on_device;  // Only now, so that a refused rate changes nothing.
  }

  /// Runs or queues a window's step. Returns the verdict that all ranks act on
  /// now: this step's if the host is to `wait` or has had to anyway, and otherwise the one
  /// before's.
  std::optional<Progress> run(Samples window, bool wait) {
    if constexpr (!std::same_as<B, Cpu>) {
      if (offloaded()) return run_on_host(window);
    }
    enqueue(window);
    return verdict(wait);
  }

  /// All of `run` that a graph can hold. Not under offload.
  void enqueue(Samples window) {
    store_.invalidate();
    Progress const* const progress = step_.layout().progress;
    comm_.main().copy(&records_.own()->last_update, &progress->summary, sizeof(ElementSummary));
    comm_.main().copy(records_.own_counts(), fp8().counts, bytes_of<CastCounts>(fp8().weights));
    SharedFacts const facts{records_.exchange(fp8().counts), model_.arrays.usage, window.first,
                            window.samples};
    step_.decide({}, &facts);
    step_.update();
    store_.distribute_all();
  }

  /// The rest of it.
  std::optional<Progress> verdict(bool wait) {
    if constexpr (!Streams<B>::asynchronous) return step_.progress();

    comm_.main().copy(&copies()->verdicts[turn_], step_.layout().progress, sizeof(Progress));
    comm_.stamp(verdict_mark());
    if (wait) {
      comm_.wait(verdict_mark());
      return copies()->verdicts[turn_];
    }
    turn_ = 1 - turn_;
    if (!std::exchange(verdict_queued_, true)) return std::nullopt;
    comm_.wait(verdict_mark());
    return copies()->verdicts[turn_];
  }

  /// Must follow any change to the step's progress from outside.
  void restart() {
    verdict_queued_ = false;
    send_scale();
  }

  /// Under offload, brings the loss scale and the delayed ones to where the model reads them.
  void send_scale() const {
    if (!offloaded()) return;
    comm_.main().store(model_.arrays.loss_scale, step_.progress().outcome.next_loss_scale);
    comm_.main().store_bytes(model_.arrays.scales, fp8().scales, bytes_of<TensorScale>(fp8().size));
  }

  [[nodiscard]] double base_rate() const {
    return device_rate_ != nullptr ? fetch(comm_.main(), device_rate_) : step_.base_rate();
  }

 private:
  struct HostCopies {
    Progress verdicts[2];
    MergedRecord merged;
    float rate;
  };

  template <std::copyable Item>
  static std::size_t bytes_of(std::int32_t count) {
    return static_cast<std::size_t>(count) * sizeof(Item);
  }

  [[nodiscard]] StepParts with_exchange(StepParts parts) const {
    parts.peers = parts.make<EngineExchange<B>>(model_);
    return parts;
  }

  [[nodiscard]] ScaleTable const& fp8() const { return step_.layout().fp8; }
  [[nodiscard]] bool offloaded() const { return model_.plan.offload; }

  [[nodiscard]] std::vector<Segment> segments() const {
    return model_.arrays.segments(model_.tensors, model_.layout, model_.plan);
  }

  void send_copies() {
    send_scale();
    store_.invalidate();
    store_.distribute_all(copy_forms);
  }

  [[nodiscard]] HostCopies* copies() const { return static_cast<HostCopies*>(pinned_.data()); }
  [[nodiscard]] Mark verdict_mark() const {
    return turn_ == 0 ? Mark::even_verdict : Mark::odd_verdict;
  }

  /// The host's own copy of the weights is not the one that the model reads.
  [[nodiscard]] ElementSummary scan_device_weights() const {
    std::vector<Segment> rows =
        model_.arrays.device_weights(model_.tensors, model_.layout, model_.plan);
    Results<B, ElementSummary> const summary(comm_.main());
    comm_.main().elementwise(CallTable(comm_.main(), std::span(rows)).get(), ScanWeights<T>{},
                             summary.get());
    return fetch(comm_.main(), summary.get());
  }

  Progress run_on_host(Samples window) {
    store_.invalidate();
    Device<B> const& device = comm_.main();
    auto const phase = device.phase("keel offloaded step");
    auto* const counts = reinterpret_cast<CastCounts*>(copies() + 1);
    auto* const usage = reinterpret_cast<float*>(counts + fp8().size);
    device.store(&records_.own()->last_update, step_.progress().summary);
    device.store_bytes(records_.own_counts(), fp8().counts, bytes_of<CastCounts>(fp8().weights));
    device.copy(&copies()->merged, records_.exchange(model_.arrays.counts), sizeof(MergedRecord));
    device.copy(counts, model_.arrays.counts, bytes_of<CastCounts>(fp8().size));
    device.copy(usage, model_.arrays.usage, model_.tensors.all().size() * sizeof(float));
    if (device_rate_ != nullptr) device.copy(&copies()->rate, device_rate_, sizeof(float));
    // The one wait. It also covers the sums on their way here and the last weights on their way
    // out.
    comm_.stamp(Mark::even_verdict);
    comm_.wait(Mark::even_verdict);

    step_.memory().upload(fp8().counts, counts, bytes_of<CastCounts>(fp8().size));
    SharedFacts const facts{&copies()->merged, usage, window.first, window.samples};
    step_.decide({}, &facts);
    send_scale();
    Decision& decision = step_.control()->decision;
    if (std::exchange(decision.scan, false))
      step_.layout().progress->summary = scan_device_weights();
    // Even a skipped step writes the copies, under their new scales.
    if (decision.apply || fp8().weights > 0) update_buckets();
    step_.end_update();
    return step_.progress();
  }

  /// A bucket is copied and gathered while the host updates the next.
  void update_buckets() {
    for (std::size_t b = 0, first = 0; b < model_.layout.buckets().size(); ++b) {
      Bucket const& bucket = model_.layout.buckets()[b];
      if (model_.layout.strips()[bucket.strip].frozen) continue;
      std::size_t const count = model_.plan.held(bucket).size();
      step_.update(step_.segments().subspan(std::exchange(first, first + count), count));
      store_.distribute(b);
    }
    comm_.join();
  }

  ShardedModel<B> const& model_;
  ProcessGroup<B>& comm_;
  RecordExchange<B> const& records_;
  WeightStore<B, T>& store_;
  Buffer<B> pinned_;
  Step step_;
  float const* device_rate_ = nullptr;
  int turn_ = 0;
  bool verdict_queued_ = false;
};

}  // namespace keel::detail
