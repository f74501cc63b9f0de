#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include <keel/io/checkpoint.hpp>

#include "support/engine.hpp"
#include "support/folder.hpp"

namespace test {

struct RunSetup {
  int stage = 0;
  bool offload = false;
  std::int64_t wide = 400;  ///< The size of "a.weight". With 400 the model has 1,003 elements.
  double lr = 0.01;
  keel::AnyScale scale = keel::DynamicScale{.initial = 64, .window = 4, .hysteresis = 2};
  std::set<std::int64_t> overflows = {};  ///< The steps, from 0, with an infinite gradient.
  std::int64_t climb_from = INT64_MAX;    ///< The step after which the loss rises.
};

/// What a user can see of a run.
struct RunView {
  std::vector<std::vector<float>> arrays;
  std::int64_t attempts = 0;
  std::int64_t updates = 0;
  std::int64_t position = 0;
  float scale = 0;

  friend bool operator==(RunView const&, RunView const&) = default;
};

/// A run whose gradients depend on the samples and on the weights that the model sees. They take
/// only exact arithmetic, so that they are the same on every machine.
class SmallRun {
 public:
  SmallRun(Rank& rank, RunSetup const& setup)
      : rank_(rank),
        setup_(setup),
        engine_{rank.backend,
                declared(setup.wide),
                rank.comm,
                keel::AdamW{.lr = setup.lr},
                setup.scale,
                keel::LinearDecay{.warmup = 2, .total = 1000},
                keel::Sharding{setup.stage, keel::Reduction::ordered, setup.offload, 32768},
                keel::LockedGlobalBatch{.samples = 4}} {}

  TestEngine<half>& engine() { return engine_; }

  /// Gives it first values, and takes some steps.
  SmallRun& start(int steps) {
    engine_.initialize([](keel::TensorInit const& tensor) {
      for (std::size_t i = tensor.name.size(); float& value : tensor.values)
        value = static_cast<float>(++i * 7919 % 65521) / 65536 - 0.5F;
    });
    return train(steps);
  }

  SmallRun& train(int steps) {
    for (int step = 0; step < steps; ++step) {
      float const scale =
          setup_.overflows.contains(engine_.attempts()) ? INFINITY : engine_.loss_scale();
      for (keel::MicroBatch const& batch : engine_.micro_batches()) {
        auto const pass = engine_.begin(batch, 1);
        {
          auto const unit = pass.backward("a");
          float const frozen = rank_.read(unit.weights<half>("a.frozen"), 6)[5];
          float const shift = frozen + static_cast<float>(batch.sample(0) % 7) / 8;
          descend(pass, keel::Param<half>{0}, 527, shift, scale);
          descend(pass, keel::Param<half>{1}, setup_.wide, shift, scale);
          descend(pass, keel::Param<float>{2}, 70, shift, scale);
        }
        pass.finish(2 + static_cast<double>(
                            std::max<std::int64_t>(engine_.attempts() - setup_.climb_from, 0)) /
                            64);
      }
      engine_.step();
    }
    return *this;
  }

  RunView view() {
    RunView seen{
        {}, engine_.attempts(), engine_.updates(), engine_.window().first, engine_.loss_scale()};
    for (char const* const name : {"embed", "a.weight", "a.gain"}) {
      seen.arrays.push_back(engine_.master(name));
      for (int const slot : {0, 1}) seen.arrays.push_back(engine_.slot(name, slot));
    }
    return seen;
  }

 private:
  static keel::Parameters<half> declared(std::int64_t wide) {
    keel::Parameters<half> params;
    params.declare("embed", {17, 31});
    params.declare("a.weight", wide, {.unit = "a"});
    params.declare<float>("a.gain", 70, {.decay = false, .unit = "a"});
    params.declare("a.frozen", 6, {.frozen = true, .unit = "a"});
    params.declare("a.empty", 0, {.unit = "a"});
    return params;
  }

  template <keel::Element T>
  void descend(keel::Pass const& pass, keel::Param<T> param, std::int64_t count, float shift,
               float scale) const {
    std::vector<T> gradient;
    for (float const weight : rank_.read(pass.weights(param), count))
      gradient.push_back((weight + shift) * scale);
    rank_.write(pass.grad(param), gradient);
  }

  Rank& rank_;
  RunSetup setup_;
  TestEngine<half> engine_;
};

using RunWork = std::function<void(SmallRun&)>;

/// What all ranks see after `work`.
inline RunView view_after(int world, RunSetup const& setup, RunWork const& work) {
  std::vector<RunView> const views = on_ranks(world, [&](Rank& rank) {
    SmallRun run(rank, setup);
    work(run);
    return run.view();
  });
  REQUIRE(std::ranges::count(views, views[0]) == world);
  return views[0];
}

/// The error that `work` raises, which must be the same on all ranks and leave the run unchanged.
inline std::string refusal_of(int world, RunSetup const& setup, RunWork const& work) {
  std::vector<std::string> const errors = errors_on_ranks(world, [&](Rank& rank) {
    SmallRun run(rank, setup);
    RunView const before = run.start(0).view();
    try {
      work(run);
    } catch (std::exception const&) {
      if (run.view() == before) throw;
      throw std::logic_error("the run has changed");
    }
  });
  REQUIRE(std::ranges::count(errors, errors[0]) == world);
  return errors[0];
}

inline std::string joined(std::vector<std::string> const& notes) {
  std::string text;
  for (std::string const& note : notes) text += note + '\n';
  return text;
}

/// Edits a manifest's text, and makes its checksum fit again.
inline void forge(Path const& checkpoint, std::string const& from, std::string const& to) {
  std::string rest = read_file(checkpoint / "manifest.json").substr(32);
  std::size_t const at = rest.find(from);
  REQUIRE(at != std::string::npos);
  rest.replace(at, from.size(), to);
  write_file(checkpoint / "manifest.json", keel::detail::disk::seal_of(rest) + rest);
}

inline void flip_byte(Path const& file, std::size_t position) {
  std::string content = read_file(file);
  content.at(position) ^= 2;
  write_file(file, content);
}

/// For holding saves in the background to plain ones.
struct TwoFolders {
  Folder folder;
  keel::Checkpoints plain{folder / "plain"};
  keel::Checkpoints background{folder / "background"};

  void save_both_ways(keel::RunRef run, std::function<void()> const& meanwhile) const {
    plain.save(run, "blob");
    keel::PendingSave pending = background.save_async(run, std::string("blob"));
    meanwhile();
    pending.wait(run);
  }

  void check_same(std::size_t checkpoints) const {
    CHECK(listing(background.folder()).size() == checkpoints);
    CHECK((files_in(plain.folder()) == files_in(background.folder())));
  }

 private:
  static std::map<Path, std::string> files_in(Path const& top) {
    std::map<Path, std::string> files;
    for (auto const& entry : std::filesystem::recursive_directory_iterator(top))
      if (entry.is_regular_file()) files[entry.path().lexically_relative(top)] = read_file(entry);
    return files;
  }
};

#if !defined(__CUDACC__)

/// An optimizer of another precision and rule than the engine's, over the one tensor "w".
struct BrainRun {
  std::vector<keel::bfloat16> weights;
  std::vector<keel::bfloat16> grads;
  keel::Optimizer<keel::Cpu, keel::bfloat16, keel::Sgd> opt;

  explicit BrainRun(std::vector<keel::bfloat16> const& values, keel::Sgd rule = {.lr = 1},
                    std::vector<std::string> const& names = {"w"})
      : weights(values),
        grads(values.size(), 0.0F),
        opt{keel::Cpu{.threads = 1}, tied(names), rule} {}

 private:
  keel::Parameters<keel::bfloat16> tied(std::vector<std::string> const& names) {
    keel::Parameters<keel::bfloat16> params;
    for (std::string const& name : names)
      params.add(name, weights.data(), grads.data(), weights.size());
    return params;
  }
};

/// The one optimizer type with a communicator, over tensors that start with the given values.
struct PeerRun {
  using Tensors = std::vector<std::pair<std::string, std::vector<half>>>;

  std::vector<half*> weights;
  keel::Optimizer<Backend, half, SpyComm, keel::AdamW, keel::AnyScale, keel::ClipNorm> opt;

  PeerRun(Rank& rank, Tensors const& tensors)
      : opt{rank.backend, held(rank, tensors), rank.comm, unclipped} {}

 private:
  /// Each tensor's gradient is its first values. One named "gain" is replicated.
  keel::Parameters<half> held(Rank& rank, Tensors const& tensors) {
    keel::Parameters<half> params;
    for (auto const& [name, values] : tensors) {
      params.add(name, weights.emplace_back(rank.hold(values)), rank.hold(values), values.size(),
                 {.replicated = name == "gain"});
    }
    return params;
  }
};

#endif

}  // namespace test
