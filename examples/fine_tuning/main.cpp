// The program of docs/fine-tuning.md: fine_tuning FOLDER
// It fails if a tensor has lost the state that it should keep.

#include <algorithm>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

// [includes]
#include <keel/io/checkpoint.hpp>
#include <keel/io/edit_weights.hpp>
#include <keel/io/transfer_state.hpp>
#include <keel/keel.hpp>
// [end]

namespace fine_tuning {

constexpr std::int64_t width = 8;

struct Weight {
  std::string name;
  std::int64_t rows;
  bool frozen = false;
};
using Model = std::vector<Weight>;
using Engine = keel::Engine<keel::Cpu, keel::bfloat16, keel::AdamW, keel::LinearDecay>;

Engine make_engine(Model const& model, std::int64_t samples) {
  keel::Parameters<keel::bfloat16> params;
  for (auto const& [name, rows, frozen] : model)
    params.declare(name, {rows, width}, {.frozen = frozen});
  return {keel::Cpu{},
          params,
          keel::AdamW{.lr = 0.05},
          keel::LinearDecay{.warmup = 2, .total = 30},
          keel::Zero2{},
          keel::LockedGlobalBatch{.samples = 4, .micro = 2, .data = {.size = samples}}};
}

void first_values(keel::TensorInit const& tensor) { std::ranges::fill(tensor.values, 0.5F); }

/// In place of a model, it pulls every weight towards 1.
void train(Engine& engine, Model const& model, int steps) {
  for (int step = 0; step < steps; ++step) {
    for (keel::MicroBatch const& batch : engine.micro_batches()) {
      keel::Pass const pass = engine.begin(batch, batch.count);
      double loss = 0;
      for (auto const& [name, rows, frozen] : model) {
        auto const* const weights = pass.weights<keel::bfloat16>(name);
        auto* const grad = pass.grad<keel::bfloat16>(name);
        for (std::int64_t i = 0; i < rows * width; ++i) {
          float const error = weights[i] - 1;
          loss += error * error / 2;
          if (!frozen) grad[i] = error;
        }
      }
      pass.finish(loss);
    }
    engine.step();
  }
  std::cout << engine.report() << '\n';
}

void show(keel::LoadedCheckpoint const& loaded) {
  for (std::string const& note : loaded.notes) std::cout << "  note: " << note << '\n';
}

void require(bool holds, char const* promise) {
  if (!holds) throw std::logic_error(std::string("it is not so that ") + promise);
}

void run(std::filesystem::path const& folder) {
  // [base]
  Model const pretraining{{"embed", 100}, {"body", 8}, {"head", 100}, {"auxiliary", 1}};
  Engine base = make_engine(pretraining, /*samples=*/1000);
  base.initialize(first_values);
  train(base, pretraining, 30);
  std::filesystem::path const pretrained = keel::Checkpoints(folder / "base").save(base).path;
  // [end]

  // [restart]
  Engine further = make_engine(pretraining, /*samples=*/600);
  show(
      keel::load_checkpoint(further, pretrained, {.restart_data = true, .restart_schedule = true}));
  // [end]
  require(further.slot("body", 1) == base.slot("body", 1), "a restart keeps the moments");
  train(further, pretraining, 5);
  require(further.report().lr > 0, "the schedule starts again");

  // [changed]
  Model model{{"embed", 120}, {"body", 8, /*frozen=*/true}, {"head", 3}, {"adapter", 2}};
  Engine engine = make_engine(model, /*samples=*/200);

  keel::Checkpoints const checkpoints{folder / "tuned"};
  if (checkpoints.resume(engine).fresh) {
    engine.initialize(first_values);
    show(keel::load_checkpoint(engine, pretrained,
                               {.weights_only = true,
                                .allow_missing = true,
                                .allow_unused = true,
                                .allow_resized = true,
                                .skip = {"head"}}));
  }
  // [end]
  require(engine.master("embed")[0] == base.master("embed")[0], "old rows are loaded");
  require(engine.master("embed").back() == 0.5 && engine.master("head")[0] == 0.5,
          "new ones are not");

  // [edit]
  keel::edit_weights(engine, "embed", [](keel::TensorInit const& embed) {
    // Each new token starts as a copy of the last old one.
    for (std::size_t i = 100 * width; i < embed.values.size(); ++i)
      embed.values[i] = embed.values[i - width];
  });
  // [end]
  require(engine.master("embed").back() == base.master("embed").back(), "an edit is stored");

  // [hold]
  engine.set_has_gradient("embed", false);
  train(engine, model, 5);
  engine.set_has_gradient("embed", true);
  // [end]
  require(engine.master("embed")[0] == base.master("embed")[0], "a held tensor stays");
  std::vector<float> const moment = engine.slot("head", 1);

  // [thaw]
  model[1].frozen = false;
  model.push_back({"second_head", 5});
  Engine next = make_engine(model, /*samples=*/200);
  next.initialize(first_values);
  show(keel::transfer_state(engine, next, {.allow_missing = true}));
  engine = std::move(next);
  // [end]
  require(engine.slot("head", 1) == moment && engine.attempts() == 5,
          "the others keep their state");
  train(engine, model, 5);
  require(engine.slot("body", 1)[0] > 0, "a thawed tensor trains");
}

}  // namespace fine_tuning

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: fine_tuning FOLDER");
  fine_tuning::run(argv[1]);
  return 0;
} catch (std::exception const& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
