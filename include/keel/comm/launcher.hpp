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

  /// The device to use, among the `visible` ones that `cudaGetDeviceCount` gives. It is the local
  /// rank's, but wraps around where each rank sees only its own, as under Slurm's
  /// `--gpus-per-task`.
  /// @throws std::invalid_argument if there is none.
  [[nodiscard]] int device(int visible) const {
    detail::check_at_least("the number of visible devices", visible, 1);
    return local_rank % visible;
  }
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
  auto const has_peers = [&](Variables const& names) {
    return has(names.world) && detail::environment(names.world) != "1";
  };
  bool const has_other = has_peers(known[1]) || has_peers(known[2]) || has_peers(known[3]);
  for (Variables const& names : known) {
    if (!has(names.world)) continue;
    if (&names == &known[0] && !has("TORCHELASTIC_RUN_ID")) {
      bool const alone = !has_peers(names);
      bool const partial = !has(names.rank) || !has(names.local_rank);
      if (!has(names.rank) && !has(names.local_rank)) continue;
      if (has_other ? alone || partial : alone && partial) continue;
    }
    // srun sets PMI_RANK and PMI_SIZE too, with no local rank of MPICH's.
    if (&names == &known[2] && !has(names.local_rank) && has(known[3].world)) continue;
    Launch const launch{detail::launch_variable(names.rank, names.world),
                        detail::launch_variable(names.world, names.world),
                        detail::launch_variable(names.local_rank, names.world), names.launcher};
    if (launch.rank >= launch.world) {
      detail::refuse(names.rank, " is ", launch.rank, ", but ", names.world, " is ", launch.world);
    }
    return launch;
  }
  return {};
}

}  // namespace keel
