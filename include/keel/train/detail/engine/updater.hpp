#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <keel/cpu/detail/streams.hpp>
#include <keel/ops/call.hpp>
#include <keel/train/detail/sharding/weight_store.hpp>
#include <keel/train/detail/step/record_exchange.hpp>
#include <keel/train/step.hpp>

namespace keel::detail {

/// Takes a window's sums through verdict and update, on the back end or, under offload, on the
/// host.
template <Backend B, Element T, PolicySet P>
class Updater {
 public:
  /// Called around the verdict and the update, if set. The facts lie where the `Step` does.
  struct Watcher {
    std::function<void(SharedFacts const&)> before;
    std::function<void()> after;
  } watcher;

  /// The pinned bytes through which the host hears of a step.
  static std::size_t mail_bytes(std::size_t tensors) {
    return sizeof(Mail) + tensors * sizeof(float);
  }

  Updater(ShardedModel<B> const& shards, RecordExchange<B> const& records, WeightStore<B, T>& store,
          P const& policies)
      : model_(shards),
        comm_(shards.comm),
        records_(records),
        store_(store),
        mail_(comm_.main(), mail_bytes(shards.tensors.all().size()), Lifetime::pinned) {
    if (shards.plan.offload) {
      offloaded_ = std::make_unique<Step<Cpu, T, P>>(Device<Cpu>(Cpu{}), shards.tensors, segments(),
                                                     policies);
      send_scale();
    } else {
      resident_ =
          std::make_unique<Step<B, T, P>>(comm_.main(), shards.tensors, segments(), policies);
    }
  }

  /// Calls `f` with the `Step`, whichever side it is on.
  template <class F>
    requires std::invocable<F, Step<B, T, P>&>
  decltype(auto) with_step(F f) {
    if (offloaded_) return f(*offloaded_);
    return f(*resident_);
  }

  [[nodiscard]] float const* loss_scale_ptr() const {
    return resident_ ? resident_->loss_scale_ptr() : model_.arrays.loss_scale;
  }

  /// Follows the shards' `rebind`.
  void rebind() {
    with_step([&](auto& step) {
      step.rebind(model_.tensors, segments());
      step.publish(std::vector<bool>(model_.tensors.all().size()));
    });
  }

  void set_rate(Number rate) {
    float const* const on_device = offloaded_ ? rate.address : nullptr;
    if (on_device != nullptr) rate = &mail()->rate;
    with_step([&](auto& step) { step.set_rate(rate); });
    device_rate_ = on_device;  // Only now, so that a refused rate changes nothing.
  }

  /// Runs or queues the step of the window at `position`. Returns the verdict that all ranks hear
  /// now: this step's if the host is to `wait` or has had to anyway, and otherwise the one
  /// before's.
  std::optional<Progress<P>> step(std::int64_t position, bool wait) {
    store_.invalidate();
    if (offloaded_) {
      Progress<P> const verdict = step_on_host(*offloaded_, position);
      if (watcher.after) watcher.after();
      return verdict;
    }

    Step<B, T, P> const& step = *resident_;
    comm_.main().copy(&records_.own()->last_update, &step.control()->progress.summary,
                      sizeof(ElementSummary));
    SharedFacts const facts{records_.exchange(), model_.arrays.usage, position};
    if (watcher.before) watcher.before(facts);
    step.decide(facts);
    step.template update<float>();
    if (watcher.after) watcher.after();
    store_.distribute_all();
    if constexpr (!Streams<B>::asynchronous) return step.progress();

    comm_.main().copy(&mail()->verdicts[turn_], &step.control()->progress, sizeof(Progress<P>));
    comm_.stamp(verdict_mark());
    if (wait) {
      comm_.wait(verdict_mark());
      return mail()->verdicts[turn_];
    }
    turn_ = 1 - turn_;
    if (!std::exchange(verdict_queued_, true)) return std::nullopt;
    comm_.wait(verdict_mark());
    return mail()->verdicts[turn_];
  }

  /// Must follow any change to the step's progress from outside.
  void restart() {
    verdict_queued_ = false;
    if (offloaded_) send_scale();
  }

 private:
  struct Mail {
    Progress<P> verdicts[2];
    MergedRecord merged;
    float rate;
  };

  [[nodiscard]] std::vector<Segment> segments() const {
    return model_.arrays.segments(model_.tensors, model_.layout, model_.plan);
  }

  [[nodiscard]] Mail* mail() const { return static_cast<Mail*>(mail_.data()); }
  [[nodiscard]] Mark verdict_mark() const {
    return turn_ == 0 ? Mark::even_verdict : Mark::odd_verdict;
  }

  void send_scale() const {
    comm_.main().store(model_.arrays.loss_scale, offloaded_->progress().outcome.next_loss_scale);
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

  Progress<P> step_on_host(Step<Cpu, T, P> const& step, std::int64_t position) {
    Device<B> const& device = comm_.main();
    auto const phase = device.phase("keel offloaded step");
    auto* const usage = reinterpret_cast<float*>(mail() + 1);
    device.store(&records_.own()->last_update, step.progress().summary);
    device.copy(&mail()->merged, records_.exchange(), sizeof(MergedRecord));
    device.copy(usage, model_.arrays.usage, model_.tensors.all().size() * sizeof(float));
    if (device_rate_ != nullptr) device.copy(&mail()->rate, device_rate_, sizeof(float));
    // The one wait. It also covers the sums on their way here and the last weights on their way
    // out.
    comm_.stamp(Mark::even_verdict);
    comm_.wait(Mark::even_verdict);

    SharedFacts const facts{&mail()->merged, usage, position};
    if (watcher.before) watcher.before(facts);
    step.decide(facts);
    send_scale();
    if (step.control()->decision.scan) step.control()->progress.summary = scan_device_weights();
    if (!step.control()->decision.apply) return step.progress();
    // A bucket is copied and gathered while the host updates the next.
    for (std::size_t b = 0, first = 0; b < model_.layout.buckets().size(); ++b) {
      Bucket const& bucket = model_.layout.buckets()[b];
      if (model_.layout.strips()[bucket.strip].frozen) continue;
      std::size_t const count = model_.plan.held(bucket).size();
      step.update(std::exchange(first, first + count), count);
      store_.distribute(b);
    }
    comm_.join();
    return step.progress();
  }

  ShardedModel<B> const& model_;
  ProcessGroup<B>& comm_;
  RecordExchange<B> const& records_;
  WeightStore<B, T>& store_;
  Buffer<B> mail_;
  std::unique_ptr<Step<B, T, P>> resident_;
  std::unique_ptr<Step<Cpu, T, P>> offloaded_;
  float const* device_rate_ = nullptr;
  int turn_ = 0;
  bool verdict_queued_ = false;
};

}  // namespace keel::detail
