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
  int local_rank = 0;                  ///< On its node: the device to use.
  std::string_view launcher = "none";  ///< "torchrun", "Open MPI", "MPICH", "Slurm" or "none".
};

namespace detail {

inline int launch_variable(char const* name, char const* because) {
  char const* const value = std::getenv(name);
  if (value == nullptr) refuse(because, " is set but ", name, " is not");
  std::string_view const text = value;
  int number = -1;
  auto const [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || end != text.data() + text.size() || number < 0) {
    refuse(name, " must be a whole number that is not negative, but is '", text, "'");
  }
  return number;
}

}  // namespace detail

/// Reads the variables of torchrun, Open MPI, MPICH or srun. Launchers nest, so the innermost that
/// is present gives all three values. With none, the process is alone.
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
  for (Variables const& names : known) {
    if (std::getenv(names.world) == nullptr) continue;
    // srun sets PMI_RANK and PMI_SIZE too, with no local rank of MPICH's.
    if (&names == &known[2] && std::getenv(names.local_rank) == nullptr &&
        std::getenv(known[3].world) != nullptr) {
      continue;
    }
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
