// Saves and resumes through the headers and libraries of two components.

#include <keel/comm/mpi.hpp>
#include <keel/io/checkpoint.hpp>
#include <keel/keel.hpp>

int main() {
  float weight = 1;
  float grad = 1;
  keel::Parameters<float> params;
  params.add("weight", &weight, &grad, 1);
  keel::Optimizer opt{keel::Cpu{}, params};
  keel::Checkpoints const checkpoints("checkpoints");
  checkpoints.save(opt);
  opt.step();
  bool const moved = weight != 1;
  bool const resumed = !checkpoints.resume(opt).fresh && weight == 1;
  int started = 1;
  MPI_Initialized(&started);
  return moved && resumed && started == 0 ? 0 : 1;
}
