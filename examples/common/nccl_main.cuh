#pragma once

#include <concepts>

#include <keel/comm/nccl.cuh>

#include "cuda_machine.cuh"
#include "mpi_main.hpp"

namespace examples {

/// `mpi_main` for a program on NCCL, with each rank on its own device.
template <std::invocable<keel::Nccl const&> Program>
int nccl_main(Program program) {
  return mpi_main([&](keel::Mpi const& mpi) {
    // All ranks leave together if one has no device, or the others would wait for it.
    int status = use_device(keel::detect_launch());
    MPI_Allreduce(MPI_IN_PLACE, &status, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    return status != 0 ? status : program(keel::Nccl::create(mpi));
  });
}

}  // namespace examples
