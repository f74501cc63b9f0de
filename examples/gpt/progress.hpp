#pragma once

#include <chrono>
#include <cstdio>
#include <iostream>
#include <optional>
#include <utility>

#include <keel/io/step_log.hpp>

#include "options.hpp"

namespace gpt {

/// Rank 0's progress lines, about one a second, and its log.
class Progress {
 public:
  /// `first` is the number of steps that an earlier run has taken.
  Progress(TrainOptions const& options, std::int64_t first)
      : first_(first),
        steps_(options.steps),
        recovers_(options.recover),
        local_steps_(options.local_steps) {
    using Mode = keel::StepLog::Mode;
    if (options.log) log_.emplace(*options.log, options.resume ? Mode::append : Mode::replace);
  }

  /// Whether a step's report is wanted, which means waiting for it.
  [[nodiscard]] bool wants(std::int64_t step) const {
    return log_ || recovers_ || due(step) || (local_steps_ && local_steps_->meets_after(step));
  }

  void add_tokens(std::int64_t count) { tokens_ += static_cast<double>(count); }

  void note(keel::StepReport const& r) {
    // With CUDA's lag a fatal verdict is seen twice.
    if (std::exchange(ended_, r.fatal)) return;
    if (log_) write(*log_, r);
    if (r.meeting) meeting_ = r.meeting;
    bool const news =
        r.cause != std::exchange(last_cause_, r.cause) && r.cause != keel::Cause::none;
    if (!r.fatal && (news || r.adopted || r.action == keel::Action::roll_back))
      std::cerr << r << '\n';
    if (!due(r.attempts)) return;
    printed_ = seconds();
    auto const done = static_cast<double>(r.attempts);
    auto const total = static_cast<double>(steps_);
    std::printf(
        "step %5.0f/%.0f  loss %.4f  %.0f tokens/s  norm %.3f  scale %g  skips %.0f  %.0f s left\n",
        done, total, r.loss, tokens_ / printed_, r.grad_norm, double{r.loss_scale},
        static_cast<double>(r.skips),
        printed_ / static_cast<double>(r.attempts - first_) * (total - done));
    if (meeting_) std::printf("  %s\n", to_string(*meeting_).c_str());
    meeting_.reset();
    std::fflush(stdout);
  }

 private:
  /// Under local steps a report is rank 0's own, and only a meeting speaks for all.
  static void write(keel::StepLog& log, keel::StepReport const& r) {
    if (!r.meeting) return log.write(r);
    log.write(r, {{"mean_loss", r.meeting->loss},
                  {"global_batch", r.meeting->global_batch()},
                  {"drift", r.meeting->drift}});
  }

  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }
  [[nodiscard]] bool due(std::int64_t step) const {
    return step == first_ + 1 || step == steps_ || seconds() > printed_ + 1;
  }

  std::int64_t first_;
  std::int64_t steps_;
  bool recovers_;
  std::optional<keel::LocalSteps> local_steps_;
  std::optional<keel::Meeting> meeting_;  ///< The last, until it is printed.
  std::optional<keel::StepLog> log_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double printed_ = 0;
  double tokens_ = 0;
  keel::Cause last_cause_ = keel::Cause::none;
  bool ended_ = false;
};

}  // namespace gpt
