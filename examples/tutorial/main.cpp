// The trainer of docs/tutorial.md: [mpirun -n RANKS] tutorial FOLDER [LAST_STEP]

#include <charconv>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <iostream>
#include <string>
#include <string_view>
#include <vector>

// [includes]
#include <keel/comm/mpi.hpp>
#include <keel/io/checkpoint.hpp>
#include <keel/keel.hpp>
#include <keel/layers.hpp>
// [end]

namespace tutorial {

// [model]
constexpr std::string_view text = "a keel keeps a ship upright, and holds it to its course. ";
constexpr std::int64_t bytes = 256;
constexpr std::int64_t width = 64;

struct Model {
  keel::Parameters<keel::half> params;
  keel::Param<keel::half> table = params.declare("embed.weight", {bytes, width}, {.unit = "embed"});
  keel::Param<keel::half> head = params.declare("head.weight", {bytes, width}, {.unit = "head"});
};
// [end]

// [pass]
/// Returns the loss of predicting `target` after `input`, and leaves its scaled gradients.
float forward_backward(Model const& model, keel::Pass const& pass, int input, int target) {
  std::vector<float> hidden(width), dhidden(width), logits(bytes), dlogits(bytes);
  {
    keel::UnitScope const unit = pass.forward("embed");
    keel::cast(keel::Cpu{}, hidden.data(), unit.weights(model.table) + input * width, width);
  }
  {
    keel::UnitScope const unit = pass.forward("head");
    keel::half const* const w = unit.weights(model.head);
    for (std::size_t i = 0; i < bytes * width; ++i) logits[i / width] += w[i] * hidden[i % width];
  }
  keel::CrossEntropyResult const result =
      keel::cross_entropy(keel::Cpu{}, dlogits.data(), logits.data(), &target,
                          {.rows = 1, .classes = bytes}, {.loss_scale = pass.loss_scale_ptr()});
  {
    keel::UnitScope const unit = pass.backward("head");
    keel::half const* const w = unit.weights(model.head);
    keel::half* const dw = unit.grad(model.head);
    for (std::size_t i = 0; i < bytes * width; ++i) {
      dw[i] = dlogits[i / width] * hidden[i % width];
      dhidden[i % width] += dlogits[i / width] * w[i];
    }
  }
  keel::UnitScope const unit = pass.backward("embed");
  keel::cast(keel::Cpu{}, unit.grad(model.table) + input * width, dhidden.data(), width);
  return result.loss;
}
// [end]

// [values]
void first_values(keel::TensorInit const& tensor) {
  auto angle = static_cast<double>(tensor.name.size());
  for (float& value : tensor.values) {
    angle += 1;
    value = static_cast<float>(0.1 * std::sin(angle * angle));
  }
}
// [end]

void train(keel::Mpi const& ranks, char const* folder, std::int64_t last_step) {
  std::ostream out(ranks.rank() == 0 ? std::cout.rdbuf() : nullptr);

  // [engine]
  Model const model;
  keel::Dataset const data{.size = std::ssize(text) - 1, .shuffle = true};
  keel::Engine engine{keel::Cpu{},
                      model.params,
                      keel::AdamW{.lr = 0.02},
                      keel::CosineDecay{.warmup = 4, .total = 60},
                      keel::ClipNorm{.max_norm = 1},
                      keel::HeadroomScale{.initial = 0x1p20},
                      keel::LockedGlobalBatch{.samples = 8, .micro = 1, .data = data},
                      ranks,
                      keel::Zero3{.reduction = keel::Reduction::ordered}};
  // [end]

  // [resume]
  keel::Checkpoints const checkpoints{folder};
  keel::LoadedCheckpoint const from = checkpoints.resume(engine);
  if (from.fresh) engine.initialize(first_values);
  for (std::string const& note : from.notes) out << note << '\n';
  // [end]
  if (!from.fresh) out << "resumed after step " << from.step << '\n';

  // [loop]
  while (engine.attempts() < last_step) {
    for (keel::MicroBatch const& batch : engine.micro_batches()) {
      auto const at = static_cast<std::size_t>(batch.sample(0));
      keel::Pass const pass = engine.begin(batch, /*tokens=*/1);
      pass.finish(forward_backward(model, pass, text[at], text[at + 1]));
    }
    keel::StepReport const report = engine.step();
    if (!report.applied() || report.attempts % 20 == 0) out << report << '\n';
  }
  // [end]

  // [save]
  checkpoints.save(engine);
  out << "weights " << std::hex << engine.digest() << '\n';
  // [end]
}

}  // namespace tutorial

int main(int argc, char** argv) {
  std::string const number = argc == 3 ? argv[2] : "60";
  char const* const end = number.data() + number.size();
  std::int64_t last_step = 0;
  if (argc < 2 || argc > 3 || std::from_chars(number.data(), end, last_step).ptr != end ||
      last_step < 1) {
    std::cerr << "usage: tutorial FOLDER [LAST_STEP], with a step of 1 or more\n";
    return 2;
  }

  // [mpi]
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  try {
    tutorial::train(keel::Mpi{}, argv[1], last_step);
  } catch (std::exception const& error) {
    std::cerr << std::string(error.what()) + '\n';
    return 1;  // Not MPI_Finalize, which would wait for peers that may be gone.
  }
  MPI_Finalize();
  // [end]
  return 0;
}
