#pragma once

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include <concepts>
#include <map>
#include <memory>
#include <tuple>

#include "kernels.hpp"

namespace gpt {

/// fp8 products with per-tensor scales, on the current device.
class CublasLt {
 public:
  /// @throws std::runtime_error if the device has no fp8 products.
  explicit CublasLt(cudaStream_t stream);

  /// c = a b'. All pointers and sizes are multiples of 16. Does not wait.
  template <keel::Fp8Type A, keel::Fp8Type B>
  void multiply(Fp8Matrix<A> a, Fp8Matrix<B> b, keel::bfloat16* c) {
    // cuBLASLt is column-major, where the same memory holds the transposes: c' = b a'.
    run(operand(b), operand(a), a.cols, c);
  }

 private:
  template <class T>
  using Owned = std::unique_ptr<T, cublasStatus_t (*)(T*)>;

  /// Column-major, with each column along the sum.
  struct Operand {
    void const* codes;
    float const* inverse_scale;
    cudaDataType type;
    int columns;
  };

  /// What a product of one shape and pair of types needs, which is slow to find.
  struct Plan {
    Owned<cublasLtMatmulDescOpaque_t> product;
    Owned<cublasLtMatrixLayoutOpaque_t> a;
    Owned<cublasLtMatrixLayoutOpaque_t> b;
    Owned<cublasLtMatrixLayoutOpaque_t> c;
    cublasLtMatmulAlgo_t algorithm = {};
  };

  template <keel::Fp8Type Code>
  static Operand operand(Fp8Matrix<Code> matrix) {
    return {matrix.codes, &matrix.scale->inverse,
            std::same_as<Code, keel::e4m3> ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2, matrix.rows};
  }

  static void set_scales(Plan const& plan, Operand a, Operand b);
  [[nodiscard]] Plan make_plan(Operand a, Operand b, int depth) const;
  void run(Operand a, Operand b, int depth, keel::bfloat16* c);

  cudaStream_t stream_;
  Owned<cublasLtContext> handle_{nullptr, cublasLtDestroy};
  std::unique_ptr<void, cudaError_t (*)(void*)> workspace_{nullptr, cudaFree};
  std::map<std::tuple<cudaDataType, cudaDataType, int, int, int>, Plan> plans_;
};

}  // namespace gpt
