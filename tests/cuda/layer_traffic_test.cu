#include <nvtx3/nvToolsExt.h>

#include <string>

#include "support/graph.cuh"
#include "support/layers.hpp"

namespace test {
namespace {

/// Every layer kernel, with all the memory that it needs, on the types of a 16-bit model.
struct LayerCalls {
  std::int64_t rows;
  std::int64_t cols;
  Array<float> residual = array_of(noise(rows * cols, 1));
  Array<float> wide = output(rows * cols);
  Array<half> x = array_of<half>(noise(rows * cols, 2));
  Array<half> y = output<half>(rows * cols);
  Array<half> dx = output<half>(rows * cols);
  Array<half> w = array_of<half>(noise(cols, 3));
  Array<half> dw = output<half>(2 * cols);
  Array<bfloat16> bx = array_of<bfloat16>(noise(rows * cols, 4));
  Array<bfloat16> by = output<bfloat16>(rows * cols);
  Array<bfloat16> bw = array_of<bfloat16>(noise(2 * cols, 5));
  Array<float> room = output(static_cast<std::int64_t>(keel::norm_workspace_size({rows, cols})));
  Array<float> losses = output(rows);
  Array<float> scale = array_of({128});
  Counts targets{std::vector<int>(static_cast<std::size_t>(rows), 1)};
  Counts offsets{{0, static_cast<int>(cols / 2), static_cast<int>(cols)}};
  Words<std::uint8_t> flags{std::vector<std::uint8_t>(static_cast<std::size_t>(rows * cols), 1)};
  Words<keel::CrossEntropyResult> result{std::vector<keel::CrossEntropyResult>(1)};

  /// Opens a range "name rows cols" around each call, for check_layer_counts.py.
  void enqueue() const {
    auto const range = [&](std::string const& name, std::function<void()> const& call) {
      nvtxRangePushA((name + " " + std::to_string(rows) + " " + std::to_string(cols)).c_str());
      call();
      nvtxRangePop();
    };
    Backend const b = backend();
    keel::AttentionShape const scores{1, 1, rows, cols};
    Mask const mask = Mask::keep(flags.data(), scores);
    // Each leaves a query half of the keys.
    Mask const documents = Mask::documents(offsets.span());
    Mask const window = Mask::sliding_window(cols / 2);
    range("documents", [&] { keel::masked_softmax(b, y.data(), x.data(), scores, documents, 1); });
    range("window_backward", [&] {
      keel::masked_softmax_backward(b, dx.data(), x.data(), y.data(), scores, window, 1);
    });
    range("masked_softmax", [&] { keel::masked_softmax(b, y.data(), x.data(), scores, mask, 1); });
    range("masked_softmax_backward", [&] {
      keel::masked_softmax_backward(b, dx.data(), x.data(), y.data(), scores, mask, 1);
    });
    range("layer_norm", [&] {
      keel::layer_norm(b, y.data(), residual.data(), w.data(), w.data(), {rows, cols}, 1e-5);
    });
    range("layer_norm_backward", [&] {
      keel::layer_norm_backward(b, wide.data(), dw.data(), dw.data() + cols, x.data(),
                                residual.data(), w.data(), {rows, cols}, 1e-5,
                                {.workspace = room.span()});
    });
    range("rms_norm",
          [&] { keel::rms_norm(b, by.data(), bx.data(), bw.data(), {rows, cols}, 1e-5); });
    range("rms_norm_backward", [&] {
      keel::rms_norm_backward(b, by.data(), bw.data() + cols, by.data(), bx.data(), bw.data(),
                              {rows, cols}, 1e-5, {.workspace = room.span()});
    });
    range("log_softmax", [&] { keel::log_softmax(b, wide.data(), bx.data(), {rows, cols}); });
    range("log_softmax_backward", [&] {
      keel::log_softmax_backward(b, wide.data(), residual.data(), wide.data(), {rows, cols});
    });
    range("z_loss", [&] {
      keel::cross_entropy_async(b, result.data(), dx.data(), x.data(), targets.data(), {rows, cols},
                                {.row_losses = losses.data(), .z_loss = 1e-4});
    });
    range("cross_entropy", [&] {
      keel::cross_entropy_async(
          b, result.data(), dx.data(), x.data(), targets.data(), {rows, cols},
          {.loss_scale = scale.data(), .label_smoothing = 0.1, .row_losses = losses.data()});
    });
  }
};

}  // namespace

TEST_CASE("layer kernels only enqueue") {
  for (std::int64_t const cols : {768, 8192, 9000}) {
    LayerCalls const calls{8, cols};
    calls.enqueue();
    CHECK(calls.result.get()[0].tokens == 8);
  }
}

TEST_CASE("a graph of layer kernels reads the loss scale when it is replayed") {
  LayerCalls const calls{9, 40};
  Graph const graph(backend().stream, [&] { calls.enqueue(); });
  calls.scale.fill(4096);
  graph.replay();
  Reals const replayed = reals(calls.dx);
  Reals const weight_grads = reals(calls.dw);
  calls.enqueue();
  CHECK((replayed == reals(calls.dx) && weight_grads == reals(calls.dw)));
  CHECK(largest(replayed) > 128);
}

TEST_CASE("layer kernels refuse a mask in host memory") {
  auto const x = output(4);
  std::vector const pads{1};
  check_refused(
      [&] {
        keel::masked_softmax(backend(), x.data(), x.data(), {1, 1, 1, 4}, Mask::left_padding(pads),
                             1);
      },
      {"left padding", "host memory"});
  std::vector const offsets{0, 4};
  check_refused(
      [&] {
        keel::masked_softmax(backend(), x.data(), x.data(), {1, 1, 1, 4}, Mask::documents(offsets),
                             1);
      },
      {"document offsets", "host memory"});
}

}  // namespace test
