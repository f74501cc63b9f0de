#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <keel/policy/detail/counters.hpp>
#include <keel/policy/detail/progress.hpp>

// A schedule's place as counters, and back. A load restarts a schedule by moving
// "run.schedule_start" alone, and all else here follows from that.
namespace keel::detail {

inline void save_schedule(ScheduleUnit unit, Progress progress, Counters& counters) {
  WriteFields const write{counters, "run."};
  Outcome const& run = progress.outcome;
  if (run.total_samples > 0) write("total_samples", run.total_samples);
  if (run.total_tokens > 0) write("total_tokens", run.total_tokens);
  progress.place_decay(unit);
  if (run.decay_start < 0) return;
  write("decay_start", run.decay_start);
  write("decay_origin", run.schedule_start);
  counters["run.decay_unit"] = name_of(unit);
}

inline void load_totals(ScheduleUnit unit, Counters const& saved, Progress& progress) {
  std::int64_t const updates = progress.scheduled(ScheduleUnit::updates);
  if (updates == 0) return;
  auto const read = [&](std::string const& name, std::int64_t& total) {
    total = -1;
    if (!saved.contains(name)) return;
    ReadFields{saved, {}}(name, total);
    check_counter(name, total);
  };
  read("run.total_samples", progress.outcome.total_samples);
  read("run.total_tokens", progress.outcome.total_tokens);
  if (progress.scheduled(unit) >= 0) return;
  refuse("the schedule counts ", name_of(unit), ", but the checkpoint does not say how many its ",
         updates, " updates had; load it with restart_schedule, or let the schedule count updates");
}

inline void load_decay(ScheduleUnit unit, bool can_start, Counters const& saved, Outcome& run,
                       std::vector<std::string>& notes) {
  ReadFields const read{saved, "run."};
  std::int64_t origin = -1;
  std::int64_t start = -1;
  read("decay_origin", origin);
  read("decay_start", start);
  auto const saved_unit = saved.find("run.decay_unit");
  if (origin != run.schedule_start || saved_unit == saved.end()) return;
  check_counter("run.decay_start", start);
  std::string const decay = concat("a decay was started after ", start, " ", saved_unit->second);
  if (!can_start) return notes.push_back(decay + ", which this schedule cannot follow");
  if (saved_unit->second != name_of(unit)) {
    refuse(decay, ", but the schedule now counts ", name_of(unit),
           "; keep the unit, or load with restart_schedule");
  }
  run.decay_start = start;
}

/// `progress` has its counts of updates already.
template <Schedule S>
void load_schedule(S const& schedule, Counters const& saved, Progress& progress,
                   std::vector<std::string>& notes) {
  ScheduleUnit const unit = schedule_unit(schedule);
  load_totals(unit, saved, progress);
  load_decay(unit, can_start_decay(schedule), saved, progress.outcome, notes);

  std::int64_t end = schedule_end(schedule);
  if constexpr (DecaysOnCall<S>) {
    if (std::int64_t const start = progress.outcome.decay_start; start >= 0)
      end = schedule_end(schedule.decaying_from(start));
  }
  std::int64_t const done = progress.scheduled(unit);
  if (end <= 0 || done < end) return;
  std::string const place =
      unit == ScheduleUnit::updates
          ? concat("at update ", end, " and the run has made ", done)
          : concat("after ", end, " ", name_of(unit), " and the run has had ", done);
  notes.push_back(concat("the schedule is over: it ends ", place,
                         ", so the rate stays at its floor; see the option restart_schedule"));
}

}  // namespace keel::detail
