#include "../common/cuda_machine.cuh"
#include "train.hpp"

int main(int argc, char** argv) {
  if (int const status = examples::use_device()) return status;
  return examples::run<examples::CudaMachine>(argc, argv);
}
