#pragma once

#include <cstdlib>

#include <keel/comm/mpi.hpp>

namespace test {

/// All ranks. The first call starts MPI.
inline keel::Mpi world(keel::MpiOptions options = {}) {
  [[maybe_unused]] static int const started = [] {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
    return std::atexit([] { MPI_Finalize(); });
  }();
  return keel::Mpi(MPI_COMM_WORLD, options);
}

}  // namespace test
