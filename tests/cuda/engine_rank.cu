// One rank of an engine with no model, for check_engine.py:
//   engine_rank ID_PATH STAGE ordered|plain OFFLOAD ROUNDS UNITS TIMEOUT [FROZEN_RANK]
// It profiles its third step, and prints its memory estimate.

#include <cuda_profiler_api.h>

#include <csignal>
#include <iostream>
#include <string>

#include <keel/comm/nccl.cuh>
#include <keel/keel.cuh>

int main(int argc, char** argv) try {
  if (argc < 8) return 2;
  keel::Launch const launch = keel::detect_launch();
  keel::Sharding const sharding{
      std::stoi(argv[2]), argv[3][0] == 'o' ? keel::Reduction::ordered : keel::Reduction::plain,
      argv[4][0] == '1', 1 << 16};
  keel::FixedAccumulation const batch{.steps = std::stoi(argv[5])};
  int const units = std::stoi(argv[6]);
  int const frozen = argc > 8 ? std::stoi(argv[8]) : -1;

  keel::Parameters<keel::half> params;
  for (int unit = 0; unit < units; ++unit) {
    params.declare(std::to_string(unit), 1 << 17, {.unit = std::to_string(unit)});
  }
  keel::EngineMemory const memory =
      keel::engine_memory(params, launch.world, launch.rank, sharding);
  std::cout << params.elements() << ' ' << memory.device << ' ' << memory.host << std::endl;

  keel::Engine engine{keel::Cuda{cudaStreamPerThread}, params, sharding, batch,
                      keel::Nccl::create(argv[1], launch, {.timeout_seconds = std::stod(argv[7])})};
  engine.initialize([](keel::TensorInit const& /*tensor*/) {});
  while (engine.attempts() < 3) {
    if (engine.attempts() == 2) cudaProfilerStart();
    for (keel::MicroBatch const& micro : engine.micro_batches()) {
      auto const pass = engine.begin(micro, 1);
      // The profiled step leaves a unit out, so that the device must be told.
      for (int unit = units - 1; unit >= (engine.attempts() == 2 ? 1 : 0); --unit) {
        static_cast<void>(
            pass.backward(std::to_string(unit)).grad<keel::half>(std::to_string(unit)));
      }
      if (launch.rank == frozen && engine.attempts() == 1) std::raise(SIGSTOP);
      pass.finish(1);
    }
    engine.step_async();
  }
  cudaProfilerStop();
  return engine.report().updates == 3 ? 0 : 1;
} catch (keel::CommError const& error) {
  std::cout << error.what() << std::endl;
  return 3;
}
