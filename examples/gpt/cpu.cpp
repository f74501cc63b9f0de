// The CPU back end: matrix products from CBLAS, and ranks over MPI.

#include <cblas.h>

#include <algorithm>
#include <cstddef>
#include <vector>

#include <keel/muon.hpp>

#include "../common/cpu_machine.hpp"
#include "decode.hpp"
#include "precision.hpp"
#include "train.hpp"

#if defined(GPT_MPI)
#include "../common/mpi_main.hpp"
#endif

namespace gpt {
namespace {

class Blas : public examples::CpuMachine {
 public:
  // OpenBLAS's own threads would cut a product by their number, and its bits would follow the cut.
  Blas() { openblas_set_num_threads(1); }

  /// CBLAS has no 16-bit product, so operands are widened and the result is rounded once.
  template <keel::Element T, keel::Element Out>
  void multiply(Product p, T const* a, T const* b, Out* c) {
    std::int64_t const count = std::int64_t{p.batch} * p.m * p.n;
    float const* const wide_a =
        widened(a, std::int64_t{p.batch - 1} * p.stride_a + std::int64_t{p.m} * p.k, a_);
    float const* const wide_b =
        widened(b, std::int64_t{p.batch - 1} * p.stride_b + std::int64_t{p.k} * p.n, b_);
    if constexpr (std::same_as<Out, float>) {
      multiply_tiles(p, wide_a, wide_b, c);
    } else {
      multiply_tiles(p, wide_a, wide_b, room(c_, count));
      keel::cast(backend(), c, c_.data(), count);
    }
  }

  /// Nor has it one in fp8.
  template <keel::Fp8Type A, keel::Fp8Type B>
  void multiply(Fp8Matrix<A> a, Fp8Matrix<B> b, keel::bfloat16* c) {
    multiply(Product{a.rows, b.rows, a.cols, false, true}, widened(a, a_), widened(b, b_), c);
  }

 private:
  static constexpr int tile = 512;

  static float* room(std::vector<float>& scratch, std::int64_t count) {
    scratch.resize(std::max(scratch.size(), static_cast<std::size_t>(count)));
    return scratch.data();
  }

  template <keel::Element T>
  static float const* widened(T const* values, std::int64_t count, std::vector<float>& scratch) {
    if constexpr (std::same_as<T, float>) {
      return values;
    } else {
      keel::cast(backend(), room(scratch, count), values, count);
      return scratch.data();
    }
  }

  template <keel::Fp8Type Code>
  static float const* widened(Fp8Matrix<Code> matrix, std::vector<float>& scratch) {
    keel::dequantize(backend(), room(scratch, std::int64_t{matrix.rows} * matrix.cols),
                     keel::TensorFp8{matrix.codes, matrix.scale}, {matrix.rows, matrix.cols});
    return scratch.data();
  }

  static void multiply_tiles(Product p, float const* a, float const* b, float* c) {
    int const down = (p.m + tile - 1) / tile;
    int const across = (p.n + tile - 1) / tile;
    for_each(
        p.batch * down * across,
        [=](int i) {
          std::ptrdiff_t const matrix = i / (down * across);
          std::ptrdiff_t const row = std::ptrdiff_t{i / across % down} * tile;
          std::ptrdiff_t const column = std::ptrdiff_t{i % across} * tile;
          cblas_sgemm(CblasRowMajor, p.transpose_a ? CblasTrans : CblasNoTrans,
                      p.transpose_b ? CblasTrans : CblasNoTrans,
                      std::min(tile, p.m - static_cast<int>(row)),
                      std::min(tile, p.n - static_cast<int>(column)), p.k, p.alpha,
                      a + matrix * p.stride_a + row * (p.transpose_a ? 1 : p.k),
                      p.transpose_a ? p.m : p.k,
                      b + matrix * p.stride_b + column * (p.transpose_b ? p.k : 1),
                      p.transpose_b ? p.k : p.n, 0, c + (matrix * p.m + row) * p.n + column, p.n);
        },
        1e-2 * std::min(p.m, tile) * std::min(p.n, tile) *
            p.k);  // BLAS does some hundred in a scalar's time.
  }

  std::vector<float> a_;
  std::vector<float> b_;
  std::vector<float> c_;
};

}  // namespace

int train_on_cpu(TrainOptions const& options) {
  auto const run = [&](keel::RankGroup auto const& comm) {
    Blas machine;
    return with_precision(options.model.precision,
                          [&]<keel::Element T>(T /*tag*/) { train<T>(machine, comm, options); });
  };
  if (keel::detect_launch().world == 1) return run(keel::SingleRank{});
#if defined(GPT_MPI)
  return examples::mpi_main(run);
#else
  throw std::runtime_error("this build has no MPI, so it runs on one rank");
#endif
}

int generate_on_cpu(GenerateOptions const& options) {
  Blas machine;
  return with_precision(options.model.precision,
                        [&]<keel::Element T>(T /*tag*/) { decode<T>(machine, options); });
}

}  // namespace gpt
