#include "../common/nccl_main.cuh"
#include "train.hpp"

int main(int argc, char** argv) {
  return examples::nccl_main([&](keel::Nccl const& nccl) {
    return examples::run<examples::CudaMachine>(nccl, argc, argv);
  });
}
