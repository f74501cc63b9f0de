#pragma once

#include <algorithm>
#include <cstddef>
#include <iomanip>
#include <iostream>
#include <string>
#include <vector>

#include <keel/keel.hpp>

#include "../common/input.hpp"
#include "model.hpp"

namespace examples {

/// Returns whether the loss fell.
template <Machine M>
bool train(M& machine, std::vector<std::uint8_t> const& text, int steps, int batch_size) {
  ByteModel model(machine, text, batch_size);
  // The scale starts too high on purpose, to show steps being skipped.
  keel::Optimizer opt{machine.backend(),
                      model.params,
                      keel::AdamW{.lr = 1e-2, .beta2 = 0.95, .weight_decay = 0.1},
                      keel::HeadroomScale{.initial = 0x1p20},
                      keel::ClipNorm{.max_norm = 1},
                      keel::CosineDecay{.warmup = steps / 20, .total = steps, .floor = 0.1},
                      keel::Options{.zero_grads = true}};
  std::cout << model.params.elements() << " parameters in fp16, " << text.size()
            << " bytes of text\n";

  int const interval = std::max(steps / 20, 1);
  std::vector<double> losses;
  for (int step = 0; step < steps; ++step) {
    keel::MicroBatch const batch{0, std::int64_t{step} * batch_size, batch_size, samples_of(text)};
    opt.step_async(model.forward_backward(batch, opt.loss_scale_ptr()));
    if (step % interval != 0 && step != steps - 1) continue;
    keel::StepReport const report = opt.report();  // The only wait in the loop.
    std::cout << report << std::endl;              // NOLINT(performance-avoid-endl)
    losses.push_back(report.loss);
  }

  // One batch is noisy, so the end is the mean of the last quarter.
  std::size_t const tail = (losses.size() + 3) / 4;
  double end = 0;
  for (std::size_t i = losses.size() - tail; i < losses.size(); ++i) end += losses[i];
  end /= static_cast<double>(tail);
  std::cout << std::setprecision(3) << "loss " << losses.front() << " -> " << end << ", "
            << opt.report().skips << " step(s) skipped\n";
  return end < 0.9 * losses.front();
}

/// The program: byte_lm TEXT_FILE [STEPS [BATCH]].
template <Machine M>
int run(int argc, char** argv) {
  try {
    if (argc < 2 || argc > 4 || std::string(argv[1]) == "--help") {
      std::cerr << "usage: " << argv[0] << " TEXT_FILE [STEPS [BATCH]]\n";
      return 2;
    }
    auto const text = read_text(argv[1], context + 1);
    int const steps = argc > 2 ? parse_int("STEPS", argv[2], 1, 1 << 30) : 400;
    int const batch = argc > 3 ? parse_int("BATCH", argv[3], 1, 1 << 16) : 64;
    M machine;
    if (train(machine, text, steps, batch)) return 0;
    std::cerr << "the loss did not fall by a tenth\n";
  } catch (std::exception const& error) {
    std::cerr << error.what() << '\n';
  }
  return 1;
}

}  // namespace examples
