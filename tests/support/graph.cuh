#pragma once

#include <exception>
#include <functional>
#include <memory>

#include <keel/keel.cuh>

namespace test {

/// What `record` enqueues on a stream, ready to replay. A capture refuses any wait or allocation.
class Graph {
 public:
  /// The capture must stay valid whatever `record` throws.
  Graph(cudaStream_t stream, std::function<void()> const& record,
        cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal)
      : stream_(stream) {
    keel::detail::check_cuda(cudaStreamBeginCapture(stream, mode), "beginning the capture");
    std::exception_ptr error;
    try {
      record();
    } catch (...) {
      error = std::current_exception();
    }
    cudaGraph_t graph = nullptr;
    keel::detail::check_cuda(cudaStreamEndCapture(stream, &graph), "ending the capture");
    std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> const owner(graph, cudaGraphDestroy);
    if (error) std::rethrow_exception(error);
    cudaGraphExec_t made = nullptr;
    keel::detail::check_cuda(cudaGraphInstantiateWithFlags(&made, graph, 0), "instantiating");
    ready_.reset(made);
  }

  [[nodiscard]] cudaError_t launch() const { return cudaGraphLaunch(ready_.get(), stream_); }
  void replay() const { keel::detail::check_cuda(launch(), "replaying a graph"); }

 private:
  cudaStream_t stream_;
  std::unique_ptr<CUgraphExec_st, decltype(&cudaGraphExecDestroy)> ready_{nullptr,
                                                                          cudaGraphExecDestroy};
};

}  // namespace test
