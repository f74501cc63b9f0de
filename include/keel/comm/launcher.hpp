#pragma once

#include <array>
#include <charconv>
#include <cstdlib>
#include <string_view>
#include <system_error>

#include <keel/core/detail/error.hpp>

namespace keel {

/// A process's place in a job.
struct Launch {
  int rank = 0;
  int world = 1;                       ///< The number of ranks.
  int local_rank = 0;                  ///< Among the ranks of its node.
  std::string_view launcher = "none";  ///< "torchrun", "Open MPI", "MPICH", "Slurm" or "none".

  /// The device to use, among the `visible` ones that `cudaGetDeviceCount` gives: that of the local
  /// rank, unless each rank sees only its own, as under Slurm's `--gpus-per-task`.
  /// @throws std::invalid_argument if there are too few.
  [[nodiscard]] int device(int visible) const {
    if (visible == 1 || (visible > 1 && has_own_devices)) return 0;
    if (local_rank >= visible)
      detail::refuse("local rank ", local_rank, " has no device, since it sees ", visible);
    return local_rank;
  }

  bool has_own_devices = false;  ///< The launcher says that no other rank sees its devices.
};

namespace detail {

/// Empty if it is not set, as images often leave it.
inline std::string_view environment(char const* name) {
  char const* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

inline int launch_variable(char const* name, char const* because) {
  std::string_view const text = environment(name);
  if (text.empty()) refuse(because, " is set but ", name, " is not");
  int number = -1;
  auto const [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || end != text.data() + text.size() || number < 0) {
    refuse(name, " must be a whole number that is not negative, but is '", text, "'");
  }
  return number;
}

}  // namespace detail

/// Reads the variables of torchrun, Open MPI, MPICH or srun. Launchers nest, so the innermost that
/// is present gives all three values. With none, the process is alone. Containers
/// often set some of torchrun's, which then give way: a lone `WORLD_SIZE`, a world of 1, or no
/// `LOCAL_RANK`.
/// @throws std::invalid_argument if that launcher's variables are incomplete or make no sense.
inline Launch detect_launch() {
  struct Variables {
    char const* launcher;
    char const* rank;
    char const* world;
    char const* local_rank;
  };
  // A batch script has SLURM_PROCID and SLURM_NTASKS without srun; only a step has its task count.
  constexpr std::array<Variables, 4> known{{
      {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"},
      {"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
      {"MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
      {"Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"},
  }};
  auto const has = [](char const* name) { return !detail::environment(name).empty(); };
  bool const has_other = has(known[1].world) || has(known[2].world) || has(known[3].world);
  for (Variables const& names : known) {
    if (!has(names.world)) continue;
    if (&names == &known[0] && !has("TORCHELASTIC_RUN_ID")) {
      bool const alone = detail::environment(names.world) == "1";
      bool const partial = !has(names.rank) || !has(names.local_rank);
      if (!has(names.rank) && !has(names.local_rank)) continue;
      if (has_other ? alone || partial : alone && partial) continue;
    }
    // srun sets PMI_RANK and PMI_SIZE too, with no local rank of MPICH's.
    if (&names == &known[2] && !has(names.local_rank) && has(known[3].world)) continue;
    Launch const launch{
        detail::launch_variable(names.rank, names.world),
        detail::launch_variable(names.world, names.world),
        detail::launch_variable(names.local_rank, names.world), names.launcher,
        &names == &known[3] &&
            (has("SLURM_GPUS_PER_TASK") ||
             detail::environment("SLURM_TRES_PER_TASK").find("gpu") != std::string_view::npos)};
    if (launch.rank >= launch.world) {
      detail::refuse(names.rank, " is ", launch.rank, ", but ", names.world, " is ", launch.world);
    }
    return launch;
  }
  return {};
}

}  // namespace keel
