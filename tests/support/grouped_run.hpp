#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "support/engine.hpp"

namespace test {

/// An engine over "plain", "matrix" and "gain", with AdamW for those that are not given to Lion.
class GroupedRun {
 public:
  static constexpr std::array<char const*, 3> names{"plain", "matrix", "gain"};
  static constexpr std::array<std::size_t, 3> sizes{9000, 40001, 77};
  static constexpr keel::AdamW adam{.lr = 0.01, .weight_decay = 0.1};
  static constexpr keel::Lion lion{.lr = 0.002};

  static std::vector<half> first_values(std::size_t tensor) {
    return random_values<half>(sizes[tensor], static_cast<unsigned>(tensor));
  }
  static std::vector<half> gradient(std::size_t tensor, std::int64_t step) {
    return random_values<half>(
        sizes[tensor], 10 * static_cast<unsigned>(step + 1) + static_cast<unsigned>(tensor));
  }

  /// Tensors are borrowed where the stage allows it.
  GroupedRun(Rank& rank, keel::Sharding sharding, std::string const& with_lion = "matrix")
      : rank_(rank),
        engine{rank.backend,
               list(sharding.stage < 2, with_lion),
               rank.comm,
               adam,
               keel::Group{"lion", lion},
               keel::Sharding{sharding.stage, sharding.reduction, sharding.offload, 32768},
               unclipped,
               keel::LockedGlobalBatch{.samples = 2}} {
    std::size_t next = 0;
    engine.initialize([&](keel::TensorInit const& tensor) {
      std::ranges::copy(first_values(next++), tensor.values.begin());
    });
  }

  /// Both micro-batches have the same gradients, but for a NaN in `spoiled`.
  keel::StepReport step(std::string const& spoiled = {}) {
    for (keel::MicroBatch const& batch : engine.micro_batches()) {
      auto const pass = engine.begin(batch, 4);
      for (std::size_t i = 0; i < names.size(); ++i) {
        std::vector<half> values = gradient(i, engine.attempts());
        if (names[i] == spoiled) values[70] = not_a_number();
        rank_.write(pass.grad<half>(names[i]), values);
      }
      pass.finish(1);
    }
    return engine.step();
  }

  std::array<half*, 3> borrowed{};

 private:
  keel::Parameters<half> list(bool borrow, std::string const& with_lion) {
    keel::Parameters<half> params;
    for (std::size_t i = 0; i < names.size(); ++i) {
      keel::TensorOptions const options{.group = names[i] == with_lion ? "lion" : ""};
      if (borrow) {
        borrowed[i] = rank_.hold(first_values(i));
        params.add(names[i], borrowed[i], rank_.hold(std::vector<half>(sizes[i], 0.0F)), sizes[i],
                   options);
      } else {
        params.declare(names[i], sizes[i], options);
      }
    }
    return params;
  }

  Rank& rank_;

 public:
  TestEngine<half, keel::Group<keel::Lion>> engine;
};

}  // namespace test
