// The manual's code for saving in the background. It is compiled, and never run.

#include <cstdint>
#include <functional>
#include <iostream>
#include <string>

#include <keel/io/checkpoint.hpp>

void train_and_save(keel::RunRef engine, std::int64_t total,
                    std::function<void()> const& train_one_step) {
  // [background]
  keel::Checkpoints const checkpoints{"runs/base"};
  keel::PendingSave pending;
  for (std::int64_t step = 1; step <= total; ++step) {
    train_one_step();
    if (step % 1000 == 0 || step == total) pending = checkpoints.save_async(engine);
  }
  for (std::string const& note : pending.wait(engine).notes) std::cerr << note << '\n';
  // [end]
}
