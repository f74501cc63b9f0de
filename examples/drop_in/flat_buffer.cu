// A trainer in the manner of llm.c: one flat buffer, its own stream, global macros, and
// --use_fast_math. It trains a bigram model twice: with its own norm and AdamW, and with keel's in
// their place. Then it gives each a NaN.

#include <cuda_bf16.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>

#define WARP_SIZE 32U
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define cudaCheck(call) check_status(call, __LINE__)
typedef __nv_bfloat16 floatX;

void check_status(cudaError_t status, int line) {
  if (status == cudaSuccess) return;
  printf("line %d: %s\n", line, cudaGetErrorString(status));
  exit(1);
}

cudaStream_t main_stream;

// The logits of the token after t are row t of a table, plus a bias.
constexpr unsigned V = WARP_SIZE;
constexpr unsigned NUM_TENSORS = 2;
constexpr unsigned NUM_PARAMETERS = V * V + V;
char const* const tensor_names[NUM_TENSORS] = {"table", "bias"};
unsigned const tensor_starts[NUM_TENSORS + 1] = {0, V* V, NUM_PARAMETERS};
constexpr float LEARNING_RATE = 0.1F, BETA1 = 0.9F, BETA2 = 0.95F, EPS = 1e-8F, DECAY = 0.1F,
                CLIP = 0.15F;

struct Model {
  floatX* params_memory;
  floatX* grads_memory;
  float* loss;
};

__device__ float warp_sum(float x) {
  for (unsigned gap = WARP_SIZE / 2; gap > 0; gap /= 2) x += __shfl_xor_sync(~0U, x, gap);
  return x;
}

// One warp, with a lane for each class. Token t is always followed by the same one.
__global__ void forward_backward_kernel(Model model) {
  unsigned const lane = threadIdx.x;
  float const bias = model.params_memory[V * V + lane];
  float loss = 0, bias_grad = 0;
  for (unsigned t = 0; t < V; ++t) {
    float const weight = expf(float(model.params_memory[t * V + lane]) + bias);
    float const probability = weight / warp_sum(weight);
    bool const is_target = lane == (5 * t + 1) % (V - 3);
    if (is_target) loss -= logf(probability) / V;
    float const grad = (probability - is_target) / V;
    model.grads_memory[t * V + lane] = grad;
    bias_grad += grad;
  }
  model.grads_memory[V * V + lane] = bias_grad;
  loss = warp_sum(loss);
  if (lane == 0) *model.loss = loss;
}

// The trainer's own step, which keel replaces.

struct AdamState {
  float master, m, v;
};

__global__ void global_norm_kernel(float* norm, floatX const* grads) {
  float squares = 0;
  for (unsigned i = threadIdx.x; i < NUM_PARAMETERS; i += WARP_SIZE)
    squares += float(grads[i]) * float(grads[i]);
  squares = warp_sum(squares);
  if (threadIdx.x == 0) *norm = sqrtf(squares);
}

__global__ void adamw_kernel(Model model, AdamState* states, float const* norm, int step) {
  unsigned const i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= NUM_PARAMETERS) return;
  float const grad = float(model.grads_memory[i]) * fminf(1, CLIP / *norm);
  AdamState& s = states[i];
  s.m = BETA1 * s.m + (1 - BETA1) * grad;
  s.v = BETA2 * s.v + (1 - BETA2) * grad * grad;
  float const direction =
      s.m / (1 - powf(BETA1, step)) / (sqrtf(s.v / (1 - powf(BETA2, step))) + EPS);
  s.master -= LEARNING_RATE * (direction + (i < V * V ? DECAY * s.master : 0));
  model.params_memory[i] = s.master;
}

void* device_zeros(size_t bytes) {
  void* data;
  cudaCheck(cudaMalloc(&data, bytes));
  cudaCheck(cudaMemsetAsync(data, 0, bytes, main_stream));
  return data;
}

void update_by_hand(Model model, int step) {
  static auto* const states = (AdamState*)device_zeros(NUM_PARAMETERS * sizeof(AdamState));
  static auto* const norm = (float*)device_zeros(sizeof(float));
  global_norm_kernel<<<1, WARP_SIZE, 0, main_stream>>>(norm, model.grads_memory);
  adamw_kernel<<<CEIL_DIV(NUM_PARAMETERS, 256), 256, 0, main_stream>>>(model, states, norm, step);
}

// [swap]
#include <keel/optimizer.cuh>

auto make_optimizer(Model model) {
  keel::Parameters<floatX> params;
  for (unsigned i = 0; i < NUM_TENSORS; ++i) {
    unsigned const start = tensor_starts[i];
    params.add(tensor_names[i], model.params_memory + start, model.grads_memory + start,
               tensor_starts[i + 1] - start, {.decay = i == 0});
  }
  return keel::Optimizer{keel::Cuda{main_stream}, params, keel::ClipNorm{CLIP},
                         keel::AdamW{LEARNING_RATE, BETA1, BETA2, EPS, DECAY}};
}

void update_with_keel(Model model, int /*step*/) {
  static auto opt = make_optimizer(model);
  keel::StepReport const report = opt.step(model.loss);
  if (!report.applied()) puts(to_string(report).c_str());
}
// [end]

float read_loss(Model model) {
  float loss;
  forward_backward_kernel<<<1, WARP_SIZE, 0, main_stream>>>(model);
  cudaCheck(cudaMemcpyAsync(&loss, model.loss, sizeof loss, cudaMemcpyDeviceToHost, main_stream));
  cudaCheck(cudaStreamSynchronize(main_stream));
  return loss;
}

struct Losses {
  float first, trained, after_nan;
};

Losses train(char const* name, void (*update)(Model, int)) {
  Model const model{(floatX*)device_zeros(NUM_PARAMETERS * sizeof(floatX)),
                    (floatX*)device_zeros(NUM_PARAMETERS * sizeof(floatX)),
                    (float*)device_zeros(sizeof(float))};
  Losses losses{read_loss(model), 0, 0};
  int step = 1;
  for (; step <= 40; ++step) {
    update(model, step);
    losses.trained = read_loss(model);
  }
  cudaCheck(cudaMemsetAsync(model.grads_memory + V * V + 7, 0xff, sizeof(floatX), main_stream));
  update(model, step);
  losses.after_nan = read_loss(model);
  printf("%s: loss %.4f -> %.4f, and after a NaN gradient %.4f\n", name, losses.first,
         losses.trained, losses.after_nan);
  return losses;
}

int main() {
  if (cudaError_t const status = cudaStreamCreateWithFlags(&main_stream, cudaStreamNonBlocking)) {
    printf("no CUDA device: %s\n", cudaGetErrorString(status));
    return 77;
  }
  Losses const own = train("by hand", update_by_hand);
  Losses const ours = train("with keel", update_with_keel);
  bool const alike =
      ours.trained < ours.first / 10 && std::fabs(ours.trained - own.trained) < 0.01F * own.trained;
  return alike && std::isnan(own.after_nan) && ours.after_nan == ours.trained ? 0 : 1;
}
