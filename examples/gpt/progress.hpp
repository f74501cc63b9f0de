#pragma once

#include <chrono>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <stdexcept>
#include <string>

#include <keel/core/report.hpp>

#include "options.hpp"

namespace gpt {

/// Rank 0's progress lines, about one a second, and its log.
class Progress {
 public:
  explicit Progress(TrainOptions const& options) : steps_(options.steps), path_(options.log) {
    if (path_) log_.open(*path_);
    log_ << std::setprecision(9);
    check();
  }

  /// Whether a step's report is wanted, which means waiting for it.
  [[nodiscard]] bool wants(std::int64_t step) const { return path_ || due(step); }

  void add_tokens(std::int64_t count) { tokens_ += static_cast<double>(count); }

  void note(keel::StepReport const& r) {
    if (path_) {
      log_ << R"({"step": )" << r.attempts;
      for (auto const& [name, value] :
           {std::pair("loss", r.loss), std::pair("grad_norm", r.grad_norm),
            std::pair("loss_scale", double{r.loss_scale}), std::pair("lr", r.lr)}) {
        log_ << R"(, ")" << name << R"(": )";
        std::isfinite(value) ? log_ << value : log_ << "null";  // JSON has no infinity.
      }
      log_ << R"(, "applied": )" << (r.applied() ? "true" : "false") << "}\n" << std::flush;
      check();
    }
    if (!due(r.attempts)) return;
    printed_ = seconds();
    auto const done = static_cast<double>(r.attempts);
    std::printf(
        "step %5.0f/%d  loss %.4f  %.0f tokens/s  norm %.3f  scale %g  skips %.0f  %.0f s left\n",
        done, steps_, r.loss, tokens_ / printed_, r.grad_norm, double{r.loss_scale},
        static_cast<double>(r.skips), printed_ / done * (steps_ - done));
    std::fflush(stdout);
    if (!r.applied()) std::cerr << r << '\n';
  }

 private:
  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }
  [[nodiscard]] bool due(std::int64_t step) const {
    return step == 1 || step == steps_ || seconds() > printed_ + 1;
  }

  void check() const {
    if (path_ && !log_) throw std::runtime_error("cannot write '" + *path_ + "'");
  }

  int steps_;
  std::optional<std::string> path_;
  std::ofstream log_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double printed_ = 0;
  double tokens_ = 0;
};

}  // namespace gpt
