// One of two ranks, for check_engine.py: lost_peer ID_PATH unwind|graph
// Rank 1 freezes. Rank 0 unwinds from an exception of its own with a collective queued, or replays
// a graph that holds one and never destroys it. It prints what it caught, and must exit.

#include <csignal>
#include <iostream>
#include <stdexcept>
#include <string_view>

#include <keel/comm/nccl.cuh>

int main(int argc, char** argv) try {
  if (argc != 3) return 2;
  keel::Nccl const nccl =
      keel::Nccl::create(argv[1], keel::detect_launch(), {.timeout_seconds = 4});
  keel::Cuda on{};
  float* values = nullptr;
  cudaStreamCreateWithFlags(&on.stream, cudaStreamNonBlocking);
  cudaMalloc(&values, sizeof(float));
  cudaMemsetAsync(values, 0, sizeof(float), on.stream);

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  cudaStreamBeginCapture(on.stream, cudaStreamCaptureModeGlobal);
  nccl.all_reduce(on, values, 1);
  cudaStreamEndCapture(on.stream, &graph);
  cudaGraphInstantiateWithFlags(&replay, graph, 0);
  cudaGraphLaunch(replay, on.stream);
  if (cudaStreamSynchronize(on.stream) != cudaSuccess || !nccl.ready()) return 1;
  std::cout << "replayed" << std::endl;
  if (nccl.rank() == 1) std::raise(SIGSTOP);

  if (std::string_view(argv[2]) == "unwind") {
    nccl.all_reduce(on, values, 1);
    throw std::runtime_error("the model failed");
  }
  cudaGraphLaunch(replay, on.stream);
  cudaStreamSynchronize(on.stream);
  return nccl.ready() ? 0 : 1;
} catch (std::exception const& error) {
  std::cout << error.what() << std::endl;
  return 3;
}
