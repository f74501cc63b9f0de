#pragma once

#include <cstdint>
#include <string>
#include <typeinfo>
#include <vector>

#include <keel/policy/detail/counters.hpp>
#include <keel/policy/detail/progress.hpp>
#include <keel/policy/detail/step_settings.hpp>

// A run's progress as the counters that files hold, and back.
namespace keel::detail {

void visit_run_fields(Outcome& outcome, FieldVisitor auto&& field) {
  field("attempts", outcome.attempts);
  field("updates", outcome.updates);
  field("skips", outcome.skips);
  field("skips_in_a_row", outcome.skips_in_a_row);
  field("rising_since", outcome.rising_since);
  field("flagged_at", outcome.diverged_at);
  field("retries", outcome.retries);
  field("rollbacks", outcome.rollbacks);
  field("rate_cut", outcome.rate_cut);
}

template <DecisionSet D>
Counters save_progress(D const& policies, PolicyProgress<D> progress) {
  Outcome& run = progress.run.outcome;
  run.attempts = progress.run.finished();
  if (progress.run.halted()) run.skips_in_a_row = 0;
  Counters counters{
      {"scale.kind", kind_name(policies.scale)},
      {"detector.kind", kind_name(policies.detector)},
      {"run.diverged_at", concat(run.diverged_at > 0 ? run.diverged_at : run.rising_since)}};
  visit_run_fields(run, WriteFields{counters, "run."});
  visit_fields(progress.scale, WriteFields{counters, "scale."});
  visit_fields(progress.detector, WriteFields{counters, "detector."});
  return counters;
}

/// Adds a note for each policy that starts fresh.
template <DecisionSet D>
PolicyProgress<D> load_progress(D const& policies, Counters const& saved,
                                std::vector<std::string>& notes) {
  auto progress = PolicyProgress<D>::start(policies);
  Outcome& run = progress.run.outcome;
  visit_run_fields(run, ReadFields{saved, "run."});
  for (std::int64_t const count :
       {run.attempts, run.updates, run.skips, run.skips_in_a_row, run.retries, run.rollbacks})
    check_counter("a count of steps", count);
  check_setting("the saved cut of the rate", run.rate_cut, run.rate_cut > 0, "above 0");
  auto const take = [&](std::string const& role, auto const& policy, auto& state) {
    std::string const kind = kind_name(policy);
    auto const found = saved.find(role + ".kind");
    if (found == saved.end()) return;
    if (found->second == kind || found->second == typeid(policy).name())
      return visit_fields(state, ReadFields{saved, role + '.'});
    notes.push_back(concat("the ", role, " policy was ", found->second, " and is now ", kind,
                           ", so it starts fresh"));
  };
  take("scale", policies.scale, progress.scale);
  take("detector", policies.detector, progress.detector);
  run.loss_scale = progress.follow_scale(policies);
  return progress;
}

/// The same two for code that knows no policy, on the bytes of a `PolicyProgress`. It is no part of
/// a step, so that only programs which save compile it.
class ProgressCodec {
 public:
  /// `policies` must outlive it.
  template <DecisionSet D>
  explicit ProgressCodec(D const& policies)
      : policies_(&policies),
        save_([](void const* own, std::string const& bytes) {
          PolicyProgress<D> progress{};
          bytes.copy(reinterpret_cast<char*>(&progress), sizeof progress);
          return save_progress(*static_cast<D const*>(own), progress);
        }),
        load_([](void const* own, Counters const& saved, std::vector<std::string>& notes) {
          return object_bytes(load_progress(*static_cast<D const*>(own), saved, notes));
        }) {}

  [[nodiscard]] Counters save(std::string const& bytes) const { return save_(policies_, bytes); }
  std::string load(Counters const& saved, std::vector<std::string>& notes) const {
    return load_(policies_, saved, notes);
  }

 private:
  void const* policies_;
  Counters (*save_)(void const*, std::string const&);
  std::string (*load_)(void const*, Counters const&, std::vector<std::string>&);
};

}  // namespace keel::detail
