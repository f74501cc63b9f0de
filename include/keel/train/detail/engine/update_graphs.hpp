#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include <keel/comm/detail/process_group.hpp>
#include <keel/policy/detail/progress.hpp>
#include <keel/policy/plan.hpp>
#include <keel/train/captured_update.hpp>

namespace keel::detail {

/// A back-end task that gives a replayed step its position, since the graph has the capture's.
struct PlaceStep {
  Progress* progress;
  std::int64_t attempts;
  std::int64_t position;

  KEEL_HD void once() const {
    // A step behind a fatal one leaves that one's outcome.
    if (progress->outcome.attempts == attempts) progress->outcome.position = position;
  }
  KEEL_HD static void each(std::int64_t /*index*/) {}
};

/// Splits an engine's update into the back end's half, which a graph can hold, and the host's,
/// which has to be done again at each replay.
template <class Core>
class UpdateGraphs {
 public:
  explicit UpdateGraphs(Core& core) : core_(core) {}

  /// Leaves the host where it was, since nothing has run.
  template <std::invocable Passes>
  CapturedUpdate capture(bool recovers, Passes passes) const {
    check_capturable(recovers);
    Recording const recording(core_);
    core_.require_samples("capture");
    passes();
    core_.require_idle("the end of capture");
    if (core_.abandoned()) refuse("a pass was left unfinished in capture, so the graph is useless");
    core_.end_passes();
    core_.parts().steps.enqueue(core_.samples());

    if (!core_.edition_) core_.edition_ = std::make_shared<char>();
    CapturedUpdate update;
    update.edition_ = core_.edition_;
    update.sizes_ = sizes();
    update.has_gradient_ = core_.model().has_gradient;
    return update;
  }

  /// Why the coming update is not the one that was captured; empty if it is.
  [[nodiscard]] std::string objection(CapturedUpdate const& update) const {
    if (!core_.edition_ || update.edition_.lock() != core_.edition_)
      return "it is not this engine's, or rebind or track_norms has been called since its capture";
    if (update.has_gradient_ != core_.model().has_gradient)
      return "set_has_gradient has changed the tensors that take part";
    if (core_.abandoned()) return "the coming update has been abandoned";
    if (update.sizes_ == sizes()) return {};
    return concat("its micro-batches have ", listed(update.sizes_),
                  " samples, but the coming update's have ", listed(sizes()));
  }

  template <std::invocable Launch>
  void replay(CapturedUpdate const& update, Launch launch) const {
    core_.require_step("replay");
    core_.require_between_steps("replay");
    if (std::string const reason = objection(update); !reason.empty()) {
      refuse("this update cannot be replayed: ", reason,
             "; where can_replay is false, run the passes and the step, or capture again");
    }
    auto& [model, records, store, passes, steps] = core_.parts();
    model.comm.join();
    core_.send_stop();
    if constexpr (std::is_void_v<std::invoke_result_t<Launch>>) {
      launch();
    } else if (auto const code = launch(); code != decltype(code){}) {
      refuse("the graph's launch returned ", static_cast<int>(code), ", so no step was taken");
    }
    core_.step_is_taken = false;
    passes.forget();
    core_.device().decide(
        PlaceStep{core_.step().layout().progress, core_.attempts() + 1, core_.window().first}, 0);
    model.comm.follow();
    core_.finish_step(steps.verdict(false));
  }

 private:
  using Group = ProcessGroup<typename Core::backend_type>;

  /// However a capture ends, the engine can go on as if there had been none.
  class Recording {
   public:
    explicit Recording(Core& core) : core_(core), one_queue_(core.comm()) {
      core.parts().passes.forget();
      core.capturing_ = true;
    }
    Recording(Recording const&) = delete;
    Recording& operator=(Recording const&) = delete;
    ~Recording() {
      core_.parts().passes.forget();
      core_.capturing_ = false;
      core_.round_ = 0;
      core_.abandoned_ = {};
    }

   private:
    Core& core_;
    typename Group::OneQueue one_queue_;
  };

  void check_capturable(bool recovers) const {
    char const* const start = "an update cannot be captured in a CUDA graph ";
    if (int const world = core_.comm().world(); world > 1)
      refuse(start, "on ", world, " ranks, whose hosts order its collectives; it can on one");
    if (core_.offloads()) refuse(start, "under offload, where the host makes it");
    if (recovers) refuse(start, "with a recovery policy, which the host consults at each step");
    if (core_.meetings_) refuse(start, "under LocalSteps, whose meetings the host holds");
    if (!core_.comm().capturing())
      refuse("capture was called while the engine's stream is not being captured");
    core_.require_between_steps("capture");
    if (core_.abandoned()) refuse("capture was called in an abandoned update; call step first");
  }

  [[nodiscard]] std::vector<std::int64_t> sizes() const {
    std::vector<std::int64_t> counts;
    for (MicroBatch const& batch : core_.window().share) counts.push_back(batch.count);
    return counts;
  }

  static std::string listed(std::vector<std::int64_t> const& counts) {
    constexpr std::size_t shown = 8;
    std::string text = counts.empty() ? "no" : "";
    for (std::size_t i = 0; i < least(counts.size(), shown); ++i)
      text += concat(i > 0 ? " + " : "", counts[i]);
    return counts.size() > shown ? concat(text, " + ", counts.size() - shown, " more counts of")
                                 : text;
  }

  Core& core_;
};

}  // namespace keel::detail
