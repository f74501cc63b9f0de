#include "saving.hpp"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <string>
#include <system_error>
#include <vector>

#include <keel/io/checkpoint.hpp>

namespace gpt {
namespace {

std::atomic<bool> signalled = false;

/// What changes a run but shows in no tensor's shape and no policy's settings.
std::string own_settings(TrainOptions const& options) {
  return "--heads " + std::to_string(options.model.config.heads) + " --sequence " +
         std::to_string(options.sequence);
}

void print_notes(std::vector<std::string> const& notes) {
  for (std::string const& note : notes) std::cout << "note: " << note << '\n';
  std::cout << std::flush;
}

}  // namespace

void catch_stop_signals() {
  struct sigaction action{};
  action.sa_handler = [](int /*signal*/) { signalled = true; };
  action.sa_flags = SA_RESTART;
  for (int const signal : {SIGTERM, SIGUSR1}) sigaction(signal, &action, nullptr);
}

bool stop_requested() { return signalled; }

void prepare_to_save(TrainOptions& options) {
  if (!options.save) return;
  keel::Checkpoints const checkpoints(*options.save);
  checkpoints.prepare();
  std::vector<keel::CheckpointInfo> const found = checkpoints.list();
  std::error_code absent;
  auto const resumes = [&](std::filesystem::path const& path) {
    return options.resume && std::filesystem::equivalent(*options.resume, path, absent);
  };
  if (found.empty() || resumes(*options.save) ||
      std::ranges::any_of(found, resumes, &keel::CheckpointInfo::path))
    return;
  options.notes.push_back(
      "warning: '" + *options.save + "' holds a run saved at step " +
      std::to_string(found[0].step) +
      ", which a later resume will no longer find first; to continue it, give --resume " +
      *options.save);
}

bool resume(keel::RunRef engine, int rank, TrainOptions const& options) {
  if (!options.resume) return false;
  keel::LoadedCheckpoint from =
      keel::Checkpoints(*options.resume).resume(engine, {.restart_data = options.restart_data});
  if (rank != 0) return !from.fresh;
  if (!from.fresh) std::cout << "resumed after step " << from.step << " from " << from.path << '\n';
  if (!from.fresh && from.blob != own_settings(options))
    from.notes.push_back("the saved run had " + from.blob + ", and this one has " +
                         own_settings(options));
  if (!from.fresh && from.step >= std::min(options.steps, options.stop_after))
    from.notes.emplace_back(
        "no step is left: --steps and --stop-after count from the start of the saved run");
  print_notes(from.notes);
  return !from.fresh;
}

void save(keel::RunRef engine, int rank, TrainOptions const& options) {
  if (!options.save) return;
  auto const saved =
      keel::Checkpoints(*options.save, {.keep = options.keep}).save(engine, own_settings(options));
  if (rank != 0) return;
  std::cout << "saved step " << saved.step << " to " << saved.path << '\n';
  print_notes(saved.notes);
}

}  // namespace gpt
