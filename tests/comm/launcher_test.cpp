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

TEST_CASE("what a container has left of torchrun's variables gives way") {
  auto const under_mpirun = [](std::vector<std::string> variables) {
    variables.insert(variables.end(), {"OMPI_COMM_WORLD_RANK=2", "OMPI_COMM_WORLD_SIZE=4",
                                       "OMPI_COMM_WORLD_LOCAL_RANK=2"});
    return launch_with(variables);
  };
  CHECK(under_mpirun({"RANK=0", "WORLD_SIZE=1"}) == "Open MPI 2/4 2");
  CHECK(under_mpirun({"RANK=0", "WORLD_SIZE=1", "LOCAL_RANK=0"}) == "Open MPI 2/4 2");
  CHECK(under_mpirun({"RANK=1", "WORLD_SIZE=2"}) == "Open MPI 2/4 2");
  CHECK(under_mpirun({"RANK=0", "WORLD_SIZE=1", "LOCAL_RANK=0", "TORCHELASTIC_RUN_ID=x"}) ==
        "torchrun 0/1 0");
  check_mentions(launch_with({"RANK=3", "WORLD_SIZE=8", "SLURM_PROCID=0", "SLURM_STEP_NUM_TASKS=1",
                              "SLURM_LOCALID=0"}),
                 {"LOCAL_RANK is not"});
  CHECK(launch_with({"WORLD_SIZE=8"}) == "none 0/1 0");
  CHECK(launch_with({"RANK=0", "WORLD_SIZE=1"}) == "none 0/1 0");
  CHECK(launch_with({"RANK=", "WORLD_SIZE=", "LOCAL_RANK="}) == "none 0/1 0");
}

TEST_CASE("a rank that sees only its own devices takes one of them") {
  keel::Launch const launch{.rank = 7, .world = 8, .local_rank = 3};
  CHECK(launch.device(4) == 3);
  CHECK(launch.device(1) == 0);
  CHECK(launch.device(2) == 1);
  check_refused([&] { return launch.device(0); }, {"visible devices", "0"});
}

}  // namespace test
