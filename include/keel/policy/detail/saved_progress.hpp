#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <typeinfo>
#include <vector>

#include <keel/policy/detail/counters.hpp>
#include <keel/policy/detail/progress.hpp>
#include <keel/policy/detail/saved_schedule.hpp>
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
  field("schedule_start", outcome.schedule_start);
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
  if (progress.run.halted()) counters["run.ended_by"] = name_of(run.cause);
  if (run.action == Action::retry) counters["run.tries"] = concat(run.tries);
  visit_run_fields(run, WriteFields{counters, "run."});
  visit_fields(progress.scale, WriteFields{counters, "scale."});
  visit_fields(progress.detector, WriteFields{counters, "detector."});
  // A clip that remembers nothing leaves no trace, so that it may be changed without a note.
  std::size_t const others = counters.size();
  visit_fields(progress.clip, WriteFields{counters, "clip."});
  if (counters.size() > others) counters["clip.kind"] = kind_name(policies.clip);
  save_schedule(schedule_unit(policies.schedule), progress.run, counters);
  return counters;
}

/// Adds a note for each thing that does not go on as it was.
template <DecisionSet D>
PolicyProgress<D> load_progress(D const& policies, Counters const& saved,
                                std::vector<std::string>& notes) {
  auto progress = PolicyProgress<D>::start(policies);
  Outcome& run = progress.run.outcome;
  visit_run_fields(run, ReadFields{saved, "run."});
  for (std::int64_t const count :
       {run.attempts, run.updates, run.skips, run.skips_in_a_row, run.retries, run.rollbacks,
        run.schedule_start, run.updates - run.schedule_start})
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
  // A load that restarts the guards does so because the old norms no longer tell anything.
  if (saved.contains("detector.kind")) take("clip", policies.clip, progress.clip);
  run.loss_scale = progress.follow_scale(policies);

  if (auto const cause = saved.find("run.ended_by"); cause != saved.end())
    notes.push_back(
        concat("the saved run had ended with ", cause->second, ", which is now cleared"));
  if (auto const tries = saved.find("run.tries"); tries != saved.end())
    notes.push_back(
        concat("a batch was being retried, and its ", tries->second, " tries no longer count"));
  load_schedule(policies.schedule, saved, progress.run, notes);
  return progress;
}

/// Takes the state of the scale policy from another run's counters.
template <DecisionSet D>
PolicyProgress<D> with_scale(D const& policies, PolicyProgress<D> progress, Counters const& other) {
  visit_fields(progress.scale, ReadFields{other, "scale."});
  progress.follow_scale(policies);
  return progress;
}

/// The same for code that knows no policy, on the bytes of a `PolicyProgress`. It is no part of
/// a step, so that only programs which save compile it.
class ProgressCodec {
 public:
  /// `policies` must outlive it.
  template <DecisionSet D>
  explicit ProgressCodec(D const& policies)
      : policies_(&policies),
        save_([](void const* own, std::string const& bytes) {
          return save_progress(*static_cast<D const*>(own), from_bytes<D>(bytes));
        }),
        load_([](void const* own, Counters const& saved, std::vector<std::string>& notes) {
          return object_bytes(load_progress(*static_cast<D const*>(own), saved, notes));
        }),
        with_scale_([](void const* own, std::string const& bytes, Counters const& other) {
          return object_bytes(
              detail::with_scale(*static_cast<D const*>(own), from_bytes<D>(bytes), other));
        }) {}

  [[nodiscard]] Counters save(std::string const& bytes) const { return save_(policies_, bytes); }
  std::string load(Counters const& saved, std::vector<std::string>& notes) const {
    return load_(policies_, saved, notes);
  }

  [[nodiscard]] std::string with_scale(std::string const& bytes, Counters const& other) const {
    return with_scale_(policies_, bytes, other);
  }

 private:
  template <DecisionSet D>
  static PolicyProgress<D> from_bytes(std::string const& bytes) {
    PolicyProgress<D> progress{};
    bytes.copy(reinterpret_cast<char*>(&progress), sizeof progress);
    return progress;
  }

  void const* policies_;
  Counters (*save_)(void const*, std::string const&);
  std::string (*load_)(void const*, Counters const&, std::vector<std::string>&);
  std::string (*with_scale_)(void const*, std::string const&, Counters const&);
};

}  // namespace keel::detail
