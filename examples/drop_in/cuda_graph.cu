// Captures a whole fp16 training step, the model's kernels included, in one CUDA graph. Replays
// skip overflows, move the loss scale and follow the schedule, and give the bits of the same steps
// run eagerly.

#include <cstdlib>
#include <iostream>
#include <vector>

#include <keel/optimizer.cuh>

namespace {

constexpr int count = 512;
constexpr int steps = 100;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw keel::CudaError(status, "a call of the example's");
}

struct Model {
  __half weights[count];
  __half grads[count];
  float loss;
};

/// Draws each weight to a target of its own. The scale is read when the kernel runs.
__global__ void forward_backward_kernel(Model* model, float const* scale) {
  __shared__ float errors[count];
  unsigned const i = threadIdx.x;
  errors[i] = __half2float(model->weights[i]) - static_cast<float>(i) / count;
  model->grads[i] = __float2half(*scale * errors[i]);
  __syncthreads();
  if (i != 0) return;
  model->loss = 0;
  for (float const error : errors) model->loss += error * error / 2;
}

std::vector<float> train(bool captured, cudaStream_t stream, Model* model) {
  check(cudaMemsetAsync(model, 0, sizeof(Model), stream));
  keel::Parameters<__half> params;
  params.add("weights", &model->weights[0], &model->grads[0], count);
  keel::Optimizer opt{keel::Cuda{stream}, params, keel::AdamW{.lr = 0.1},
                      keel::DynamicScale{.initial = 0x1p19, .window = 10},
                      keel::CosineDecay{.warmup = 5, .total = steps}};
  // [enqueue]
  auto const enqueue_step = [&] {
    forward_backward_kernel<<<1, count, 0, stream>>>(model, opt.loss_scale_ptr());
    opt.step_async(&model->loss);  // Three launches.
  };
  // [end]

  if (captured) {
    // [graph]
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    enqueue_step();
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiateWithFlags(&replay, graph, 0));
    for (int step = 0; step < steps; ++step) check(cudaGraphLaunch(replay, stream));
    // [end]
    check(cudaStreamSynchronize(stream));
    check(cudaGraphExecDestroy(replay));
    check(cudaGraphDestroy(graph));
  } else {
    for (int step = 0; step < steps; ++step) enqueue_step();
  }

  keel::StepReport const report = opt.report();
  std::cout << (captured ? "replayed: " : "eager: ") << report << "; " << report.skips
            << " skipped\n";
  return report.loss < 0.1 && report.skips > 0 ? opt.master("weights") : std::vector<float>();
}

}  // namespace

int main() {
  cudaStream_t stream = nullptr;
  if (cudaError_t const status = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)) {
    std::cerr << "no CUDA device: " << cudaGetErrorString(status) << '\n';
    return 77;
  }
  Model* model = nullptr;
  check(cudaMalloc(&model, sizeof(Model)));
  std::vector<float> const eager = train(false, stream, model);
  bool const same = !eager.empty() && train(true, stream, model) == eager;
  check(cudaFree(model));
  check(cudaStreamDestroy(stream));
  return same ? 0 : 1;
}
