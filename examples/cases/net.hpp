#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include <keel/core/parameters.hpp>

namespace cases {

/// Samples of a made-up task: which of 8 classes a fixed random function gives 16 numbers.
struct Batch {
  static constexpr int features = 16;
  static constexpr int classes = 8;

  std::vector<float> inputs;
  std::vector<std::int32_t> targets;

  /// Samples [first, first + count) of the endless stream that `seed` picks.
  static Batch of(std::int64_t first, int count = 32, std::uint64_t seed = 0);
  void append(Batch const& other);
};

/// An activation or its gradient, as it is stored.
using Stored = std::variant<std::vector<keel::half>, std::vector<float>>;

struct NetOptions {
  unsigned seed = 1;
  /// The size of the residual stream. Large models trained in bf16 reach many thousands.
  float stream = 1;
  std::set<std::string> in_fp32 = {};  ///< The tensors that are not held in fp16.
  bool all_fp32 = false;
};

/// A classifier of two residual blocks. Weights, activations and gradients are stored in fp16, and
/// arithmetic is in fp32.
class Net {
 public:
  keel::Parameters<keel::half> params;

  explicit Net(NetOptions options = {});
  Net(Net const&) = delete;
  Net& operator=(Net const&) = delete;

  /// Leaves the gradients of loss * scale, and returns the loss.
  float run(Batch const& batch, float scale);

  /// From now on shows `probes` every tensor as it is stored.
  template <class Probes>
    requires(Probes::enabled)
  void watch(Probes& probes) {
    watcher_ = [&probes](std::string const& name, Stored const& tensor, bool gradient) {
      std::visit(
          [&](auto const& values) {
            gradient ? probes.record_gradient(name, values) : probes.record(name, values);
          },
          tensor);
    };
  }

  struct Matrix {
    std::string name;
    int rows;
    int cols;
    std::vector<keel::half> weights;
    std::vector<keel::half> grads;
  };

  [[nodiscard]] std::span<Matrix> matrices() { return matrices_; }

 private:
  using Values = std::vector<float>;

  /// Stores a tensor in its format, and gives what later layers read from there.
  [[nodiscard]] Values store(std::string const& name, Values const& values,
                             bool gradient = false) const;

  NetOptions options_;
  std::vector<Matrix> matrices_;
  std::function<void(std::string const&, Stored const&, bool)> watcher_;
};

}  // namespace cases
