#pragma once

#include <algorithm>
#include <concepts>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <stdexcept>
#include <string>
#include <thread>

#include <keel/comm/launcher.hpp>
#include <keel/comm/mpi.hpp>

namespace examples {

/// Ranks that each took a thread for every core would spend their time waiting for each other.
inline void share_cores() {
#if defined(_OPENMP)
  if (std::getenv("OMP_NUM_THREADS") != nullptr) return;
  MPI_Comm node = MPI_COMM_NULL;
  int neighbours = 1;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
  MPI_Comm_size(node, &neighbours);
  MPI_Comm_free(&node);
  auto const cores = static_cast<int>(std::thread::hardware_concurrency());
  omp_set_num_threads(std::clamp(cores / neighbours, 1, omp_get_max_threads()));
#endif
}

/// Under a launcher that MPI does not know, each process would be a whole job of its own.
inline keel::Mpi one_job(keel::Mpi const& mpi) {
  keel::Launch const launch = keel::detect_launch();
  if (launch.world <= mpi.size()) return mpi;
  throw std::runtime_error(std::string(launch.launcher) + " has started " +
                           std::to_string(launch.world) + " processes, but MPI joins only " +
                           std::to_string(mpi.size()) +
                           "; start this program with mpirun, or with srun --mpi=pmix");
}

/// Runs `program` between MPI's start and end, with or without `mpirun`, and returns its exit
/// status.
template <std::invocable<keel::Mpi const&> Program>
int mpi_main(Program program) {
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  share_cores();
  try {
    int const status = program(one_job(keel::Mpi{}));
    MPI_Finalize();
    return status;
  } catch (std::exception const& error) {
    // Without finalising, which would wait for peers that may be gone. The launcher then ends them.
    std::cerr << std::string(error.what()) + '\n';
    return 1;
  }
}

}  // namespace examples
