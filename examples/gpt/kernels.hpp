#pragma once

#include <cmath>
#include <cstdint>

#include <keel/core/element.hpp>
#include <keel/core/scaling.hpp>

// The model's own small kernels, each a function of one output index. None uses atomics, so all
// repeat.
namespace gpt {

/// Row-major c[i] = alpha a[i] b[i] for each of `batch` matrices, where c[i] is m x n and dense.
struct Product {
  int m;
  int n;
  int k;
  bool transpose_a = false;
  bool transpose_b = false;
  int batch = 1;
  int stride_a = 0;
  int stride_b = 0;
  float alpha = 1;
};

/// A row-major matrix of fp8 codes under one scale.
template <keel::Fp8Type Code>
struct Fp8Matrix {
  Code const* codes;
  keel::TensorScale const* scale;
  int rows;
  int cols;
};

template <keel::Element T>
struct Embed {
  float* x;
  std::int32_t const* tokens;
  std::int32_t const* positions;
  T const* token_table;
  T const* position_table;
  int width;

  KEEL_HD void operator()(int i) const {
    x[i] = token_table[std::int64_t{tokens[i / width]} * width + i % width] +
           position_table[std::int64_t{positions[i / width]} * width + i % width];
  }
};

/// Adds each row's gradient to its token's. A token's first row sums them all, in fp32.
template <keel::Element T>
struct EmbedBackward {
  T* table_grad;
  float const* dx;
  std::int32_t const* tokens;
  std::int32_t const* first;  ///< Whether a row is its token's first.
  std::int32_t const* next;   ///< The next row of the same token, or -1.
  int width;

  KEEL_HD void operator()(int i) const {
    if (first[i / width] == 0) return;
    float sum = 0;
    for (int row = i / width; row >= 0; row = next[row]) sum += dx[row * width + i % width];
    table_grad[std::int64_t{tokens[i / width]} * width + i % width] += sum;
  }
};

template <keel::Element Out, keel::Element In>
struct ColumnSums {
  Out* sums;
  In const* values;
  int rows;
  int columns;

  KEEL_HD void operator()(int column) const {
    float sum = 0;
    for (int row = 0; row < rows; ++row) sum += values[row * columns + column];
    sums[column] = sum;
  }
};

/// y = x + branch + bias: the residual stream, which is fp32.
template <keel::Element T>
struct AddBranch {
  float* y;
  float const* x;
  T const* branch;
  float const* bias;
  int width;

  KEEL_HD void operator()(int i) const { y[i] = x[i] + (branch[i] + bias[i % width]); }
};

/// Between rows of `parts` x heads x size values, and `parts` arrays of {batch, heads, tokens,
/// size}.
template <keel::Element T>
struct Heads {
  T* rows;
  T* split[3];
  int parts;
  int heads;
  int size;
  int queries;
  int past = 0;      ///< Parts 1 and 2 are the key/value cache: new tokens go after these,
  int capacity = 0;  ///< and each head has room for so many.

  [[nodiscard]] KEEL_HD T& at(int i) const {
    int const width = heads * size;
    int const part = i / width % parts;
    int const row = i / width / parts;
    int const head = row / queries * heads + i % width / size;
    int const token =
        part == 0 ? head * queries + row % queries : head * capacity + past + row % queries;
    return (part == 0 ? split[0] : part == 1 ? split[1] : split[2])[token * size + i % size];
  }
};

template <keel::Element T>
struct SplitHeads {
  Heads<T> heads;
  float const* bias = nullptr;

  KEEL_HD void operator()(int i) const {
    heads.at(i) = heads.rows[i] +
                  (bias != nullptr ? bias[i % (heads.parts * heads.heads * heads.size)] : 0.0F);
  }
};

template <keel::Element T>
struct MergeHeads {
  Heads<T> heads;

  KEEL_HD void operator()(int i) const { heads.rows[i] = heads.at(i); }
};

/// GPT-2's tanh approximation of GELU, of x + bias, as x times a sigmoid; or with `backward`, y
/// times its slope.
template <keel::Element T>
struct Gelu {
  T* y;
  T const* x;
  float const* bias;
  int width;
  bool backward = false;

  KEEL_HD void operator()(int i) const {
    constexpr float linear = 1.5957691216F;  // 2 sqrt(2 / pi)
    constexpr float cubic = linear * 0.044715F;
    float const v = x[i] + bias[i % width];
    float const gate = 1 / (1 + expf(-v * (linear + cubic * v * v)));
    y[i] = backward ? y[i] * gate * (1 + v * (1 - gate) * (linear + 3 * cubic * v * v)) : v * gate;
  }
};

}  // namespace gpt
