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
#include <keel/policy/plan.hpp>
#include <keel/train/detail/sharding/weight_store.hpp>
#include <keel/train/detail/step/record_exchange.hpp>
#include <keel/train/detail/step/step.hpp>

namespace keel::detail {

/// Takes a window's sums through verdict and update, on the back end or, under offload, on the
/// host.
template <Backend B, Element T>
class StepRunner {
 public:
  /// The pinned bytes through which the host learns of a step.
  static std::size_t pinned_bytes(std::size_t tensors) {
    return sizeof(HostCopies) + tensors * sizeof(float);
  }

  /// Under offload, `parts` are the host's.
  StepRunner(ShardedModel<B> const& model, RecordExchange<B> const& records,
             WeightStore<B, T>& store, StepParts parts, StepSettings const& settings)
      : model_(model),
        comm_(model.comm),
        records_(records),
        store_(store),
        pinned_(comm_.main(), pinned_bytes(model.tensors.all().size()), Lifetime::pinned),
        step_(std::move(parts), settings, model.tensors, segments(), -1) {
    restart();
  }

  [[nodiscard]] Step& step() { return step_; }

  [[nodiscard]] float const* loss_scale_ptr() const {
    return offloaded() ? model_.arrays.loss_scale : step_.loss_scale_ptr();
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
  std::optional<Progress> run(Window const& window, bool wait) {
    store_.invalidate();
    if constexpr (!std::same_as<B, Cpu>) {
      if (offloaded()) return run_on_host(window);
    }

    Progress const* const progress = step_.layout().progress;
    comm_.main().copy(&records_.own()->last_update, &progress->summary, sizeof(ElementSummary));
    SharedFacts const facts{records_.exchange(), model_.arrays.usage, window.first, window.samples};
    step_.decide({}, &facts);
    step_.update();
    store_.distribute_all();
    if constexpr (!Streams<B>::asynchronous) return step_.progress();

    comm_.main().copy(&copies()->verdicts[turn_], progress, sizeof(Progress));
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

  /// Under offload, brings the loss scale to where the model reads it.
  void send_scale() const {
    if (offloaded())
      comm_.main().store(model_.arrays.loss_scale, step_.progress().outcome.next_loss_scale);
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

  [[nodiscard]] bool offloaded() const { return model_.plan.offload; }

  [[nodiscard]] std::vector<Segment> segments() const {
    return model_.arrays.segments(model_.tensors, model_.layout, model_.plan);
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

  Progress run_on_host(Window const& window) {
    Device<B> const& device = comm_.main();
    auto const phase = device.phase("keel offloaded step");
    auto* const usage = reinterpret_cast<float*>(copies() + 1);
    device.store(&records_.own()->last_update, step_.progress().summary);
    device.copy(&copies()->merged, records_.exchange(), sizeof(MergedRecord));
    device.copy(usage, model_.arrays.usage, model_.tensors.all().size() * sizeof(float));
    if (device_rate_ != nullptr) device.copy(&copies()->rate, device_rate_, sizeof(float));
    // The one wait. It also covers the sums on their way here and the last weights on their way
    // out.
    comm_.stamp(Mark::even_verdict);
    comm_.wait(Mark::even_verdict);

    SharedFacts const facts{&copies()->merged, usage, window.first, window.samples};
    step_.decide({}, &facts);
    send_scale();
    if (step_.control()->decision.scan) step_.layout().progress->summary = scan_device_weights();
    if (step_.control()->decision.apply) update_buckets();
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
