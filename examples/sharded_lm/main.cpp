#include "../common/cpu_machine.hpp"
#include "../common/mpi_main.hpp"
#include "train.hpp"

int main(int argc, char** argv) {
  return examples::mpi_main(
      [&](keel::Mpi const& mpi) { return examples::run<examples::CpuMachine>(mpi, argc, argv); });
}
