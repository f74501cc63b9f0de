// Fits a line in fp16. The first steps overflow, are skipped, and lower the loss scale.

#include <array>
#include <iostream>

#include <keel/keel.hpp>

int main() {
  std::array<keel::half, 1> weights{0}, grads{}, bias{0}, bias_grads{};

  // Returns the squared error from y = 3x + 1, and leaves the gradients of that loss times `scale`.
  auto const forward_backward = [&](float scale) {
    float loss = 0;
    grads[0] = bias_grads[0] = 0;
    for (float const x : {-1.0F, 1.0F}) {
      float const error = weights[0] * x + bias[0] - (3 * x + 1);
      loss += error * error / 2;
      grads[0] += scale * error * x;
      bias_grads[0] += scale * error;
    }
    return loss;
  };

  // [step]
  keel::Parameters<keel::half> params;
  params.add("proj.weight", weights.data(), grads.data(), weights.size());
  params.add("proj.bias", bias.data(), bias_grads.data(), bias.size(), {.decay = false});

  keel::Optimizer opt{keel::Cpu{}, params, keel::AdamW{.lr = 0.05},
                      keel::DynamicScale{.initial = 65536}, keel::ClipNorm{.max_norm = 1}};

  for (int step = 0; step < 300; ++step) {
    float const loss = forward_backward(opt.loss_scale());  // Gradients of loss * scale.
    keel::StepReport const report = opt.step(loss);
    if (!report.applied()) std::cerr << report << '\n';
  }
  // [end]

  std::cout << "y = " << weights[0] << " x + " << bias[0] << '\n';
  return forward_backward(1) < 0.01F ? 0 : 1;
}
