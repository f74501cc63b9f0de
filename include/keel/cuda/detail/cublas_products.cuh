#pragma once

#include <cublas_v2.h>

#include <array>
#include <concepts>
#include <cstddef>
#include <memory>

#include <keel/cuda/backend.cuh>
#include <keel/cuda/detail/matrix_kernels.cuh>

namespace keel::detail {

inline void check_cublas(cublasStatus_t status, char const* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw CudaError(
      status == CUBLAS_STATUS_ALLOC_FAILED ? cudaErrorMemoryAllocation : cudaErrorUnknown, action,
      concat("cuBLAS says ", cublasGetStatusName(status)));
}

/// cuBLAS has no symmetric product for tensor cores, so all three are general ones.
template <>
class Products<Cuda> {
 public:
  explicit Products(Cuda backend)
      : device_(backend), memory_(device_, library_bytes + sizeof(ExactSum), Lifetime::state) {
    cublasHandle_t made = nullptr;
    check_cublas(cublasCreate(&made), "making a cuBLAS handle");
    handle_.reset(made);
    check_cublas(cublasSetStream(made, backend.stream), "giving cuBLAS the stream");
    // With its own, cuBLAS allocates nothing in a step, and its choices do not follow free memory.
    check_cublas(cublasSetWorkspace(made, memory_.data(), library_bytes),
                 "giving cuBLAS its workspace");
  }

  /// Before Ampere cuBLAS has no bf16.
  template <std::invocable<float> Work>
  void with_type(DType narrowest, Work work) const {
    narrowest == DType::bf16&& device_.target().architecture >= 80 ? work(bfloat16{}) : work(0.0F);
  }

  template <Element T>
  void normalise(Matrix<T> const& x, Matrix<float> const& from, double eps) const {
    auto* const squares =
        reinterpret_cast<ExactSum*>(static_cast<std::byte*>(memory_.data()) + library_bytes);
    device_.zero(squares, sizeof *squares);
    launch("matrix norm", matrix_squares_kernel<float>, shape_for(from.rows), stream(), from,
           squares);
    copy(x, from, {.times = 1, .squares = squares, .eps = eps});
  }

  template <Element T>
  void gram(Matrix<T> const& a, Matrix<T> const& x) const {
    product(a, x, x.tall(), x, !x.tall(), 1, 0);
  }

  template <Element T>
  void quadratic(Matrix<T> const& p, Matrix<T> const& a, std::array<double, 3> const& terms) const {
    copy(p, a, {.times = terms[1], .diagonal = static_cast<float>(terms[0])});
    product(p, a, false, a, false, static_cast<float>(terms[2]), 1);
  }

  template <Element T>
  void multiply(Matrix<T> const& y, Matrix<T> const& p, Matrix<T> const& x) const {
    product(y, x.tall() ? x : p, false, x.tall() ? p : x, false, 1, 0);
  }

  template <Element T>
  void scale(Matrix<float> const& to, Matrix<T> const& x, double factor) const {
    copy(to, x, {.times = factor});
  }

 private:
  static constexpr std::size_t library_bytes = 32 << 20;  // What NVIDIA advises for Hopper.

  struct Destroy {
    void operator()(cublasHandle_t handle) const { cublasDestroy(handle); }
  };

  [[nodiscard]] cudaStream_t stream() const { return device_.target().stream; }

  [[nodiscard]] LaunchShape shape_for(int rows) const {
    constexpr int warps = 4;
    return {device_.target().capped(ceil_div(rows, warps)), warps * warp_threads};
  }

  template <Element To, Element From>
  void copy(Matrix<To> const& to, Matrix<From> const& from, MatrixFactor factor) const {
    launch("matrix scale", matrix_scale_kernel<To, From>, shape_for(to.rows), stream(), to, from,
           factor);
  }

  /// c = alpha a b + beta c. cuBLAS is column-major, so it is given the transposed equation.
  template <Element T>
  void product(Matrix<T> const& c, Matrix<T> const& a, bool turn_a, Matrix<T> const& b, bool turn_b,
               float alpha, float beta) const {
    constexpr cudaDataType type = std::same_as<T, float> ? CUDA_R_32F : CUDA_R_16BF;
    auto const operation = [](bool turn) { return turn ? CUBLAS_OP_T : CUBLAS_OP_N; };
    check_cublas(cublasGemmEx(handle_.get(), operation(turn_b), operation(turn_a), c.columns,
                              c.rows, turn_a ? a.rows : a.columns, &alpha, b.data, type, b.stride,
                              a.data, type, a.stride, &beta, c.data, type, c.stride,
                              CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
                 "a matrix product");
  }

  Device<Cuda> device_;
  Buffer<Cuda> memory_;
  std::unique_ptr<cublasContext, Destroy> handle_;
};

}  // namespace keel::detail
