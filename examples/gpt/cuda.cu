// The CUDA back end: matrix products from cuBLAS and cuBLASLt, and ranks over NCCL.

#include <cublas_v2.h>

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include <keel/layers.cuh>
#include <keel/muon.cuh>
#include <keel/quantize.cuh>

#include "../common/cuda_machine.cuh"
#include "cublaslt.hpp"
#include "decode.hpp"
#include "precision.hpp"
#include "train.hpp"

#if defined(GPT_NCCL)
#include "../common/nccl_main.cuh"
#endif

namespace gpt {
namespace {

class Cublas : public examples::CudaMachine {
 public:
  explicit Cublas(ModelOptions const& model) {
    if (model.fp8_copy() == keel::Fp8Copy::per_tensor) fp8_.emplace(backend().stream);
    cublasHandle_t handle = nullptr;
    check(cublasCreate(&handle));
    handle_.reset(handle);
    check(cublasSetStream(handle, backend().stream));
    check(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  }

  /// cuBLAS is column-major, where the same memory holds the transposes: c' = b' a'.
  template <keel::Element T, keel::Element Out>
  void multiply(Product p, T const* a, T const* b, Out* c) const {
    float const zero = 0;
    check(cublasGemmStridedBatchedEx(handle_.get(), p.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N,
                                     p.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N, p.n, p.m, p.k,
                                     &p.alpha, b, type<T>(), p.transpose_b ? p.k : p.n, p.stride_b,
                                     a, type<T>(), p.transpose_a ? p.m : p.k, p.stride_a, &zero, c,
                                     type<Out>(), p.n, std::int64_t{p.m} * p.n, p.batch,
                                     CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  }

  template <keel::Fp8Type A, keel::Fp8Type B>
  void multiply(Fp8Matrix<A> a, Fp8Matrix<B> b, keel::bfloat16* c) {
    fp8_.value().multiply(a, b, c);
  }

 private:
  template <keel::Element T>
  static cudaDataType type() {
    if (std::same_as<T, float>) return CUDA_R_32F;
    return std::same_as<T, keel::half> ? CUDA_R_16F : CUDA_R_16BF;
  }

  static void check(cublasStatus_t status) {
    if (status != CUBLAS_STATUS_SUCCESS)
      throw std::runtime_error(std::string("cuBLAS: ") + cublasGetStatusString(status));
  }

  std::unique_ptr<cublasContext, decltype(&cublasDestroy)> handle_{nullptr, cublasDestroy};
  std::optional<CublasLt> fp8_;
};

}  // namespace

int train_on_cuda(TrainOptions const& options) {
  auto const run = [&](keel::RankGroup auto const& comm) {
    Cublas machine(options.model);
    return with_precision(options.model.precision,
                          [&]<keel::Element T>(T /*tag*/) { train<T>(machine, comm, options); });
  };
  if (keel::detect_launch().world > 1) {
#if defined(GPT_NCCL)
    return examples::nccl_main(run);
#else
    throw std::runtime_error("this build lacks MPI or NCCL, so it runs on one device");
#endif
  }
  if (int const status = examples::use_device()) return status;
  return run(keel::SingleRank{});
}

int generate_on_cuda(GenerateOptions const& options) {
  if (int const status = examples::use_device()) return status;
  Cublas machine(options.model);
  return with_precision(options.model.precision,
                        [&]<keel::Element T>(T /*tag*/) { decode<T>(machine, options); });
}

}  // namespace gpt
