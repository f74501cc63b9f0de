#include <unistd.h>

#include <string>
#include <vector>

#include <keel/comm/launcher.hpp>

#include "support/catch.hpp"

namespace test {

/// "launcher rank/world local", or the error, with only these variables set.
std::string launch_with(std::vector<std::string> variables) {
  std::vector<char*> pointers(variables.size() + 1);
  for (std::size_t i = 0; i < variables.size(); ++i) pointers[i] = variables[i].data();
  char** const real = std::exchange(environ, pointers.data());
  std::string text;
  try {
    keel::Launch const launch = keel::detect_launch();
    text = keel::detail::concat(launch.launcher, " ", launch.rank, "/", launch.world, " ",
                                launch.local_rank);
  } catch (std::invalid_argument const& error) {
    text = error.what();
  }
  environ = real;
  return text;
}

TEST_CASE("each launcher's variables are read") {
  CHECK(launch_with({}) == "none 0/1 0");
  CHECK(launch_with({"OMPI_COMM_WORLD_RANK=5", "OMPI_COMM_WORLD_SIZE=8",
                     "OMPI_COMM_WORLD_LOCAL_RANK=1"}) == "Open MPI 5/8 1");
  CHECK(launch_with({"PMI_RANK=2", "PMI_SIZE=3", "MPI_LOCALRANKID=0"}) == "MPICH 2/3 0");
  CHECK(launch_with({"SLURM_PROCID=6", "SLURM_STEP_NUM_TASKS=8", "SLURM_LOCALID=2", "PMI_RANK=6",
                     "PMI_SIZE=8"}) == "Slurm 6/8 2");
}

TEST_CASE("the innermost launcher wins and a batch script is no launcher") {
  CHECK(launch_with({"SLURM_PROCID=1", "SLURM_STEP_NUM_TASKS=2", "SLURM_LOCALID=0", "RANK=7",
                     "WORLD_SIZE=8", "LOCAL_RANK=3"}) == "torchrun 7/8 3");
  CHECK(launch_with({"SLURM_PROCID=0", "SLURM_NTASKS=16", "SLURM_LOCALID=0"}) == "none 0/1 0");
}

TEST_CASE("broken launcher variables are named") {
  check_mentions(launch_with({"WORLD_SIZE=8", "LOCAL_RANK=0"}), {"RANK is not"});
  check_mentions(launch_with({"RANK=x1", "WORLD_SIZE=8", "LOCAL_RANK=0"}), {"RANK", "'x1'"});
  check_mentions(launch_with({"RANK=8", "WORLD_SIZE=8", "LOCAL_RANK=0"}),
                 {"RANK is 8", "WORLD_SIZE is 8"});
}

}  // namespace test
