#include "cublaslt.hpp"

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace gpt {
namespace {

constexpr std::size_t workspace_bytes = std::size_t{32} << 20;  // What NVIDIA advises for Hopper.

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw std::runtime_error(std::string("cuBLASLt: ") + cublasLtGetStatusString(status));
}

void check(cudaError_t code) {
  if (code != cudaSuccess)
    throw std::runtime_error(std::string("preparing fp8 products: ") + cudaGetErrorString(code));
}

void require_fp8() {
  int device = 0;
  cudaDeviceProp properties{};
  check(cudaGetDevice(&device));
  check(cudaGetDeviceProperties(&properties, device));
  if (properties.major * 10 + properties.minor >= 89) return;
  throw std::runtime_error("--precision fp8 needs compute capability 8.9 or later, but " +
                           std::string(properties.name) + " has " +
                           std::to_string(properties.major) + '.' +
                           std::to_string(properties.minor) + "; use bf16 or mxfp8");
}

template <class T, class... Arguments>
std::unique_ptr<T, cublasStatus_t (*)(T*)> create(cublasStatus_t (*make)(T**, Arguments...),
                                                  cublasStatus_t (*destroy)(T*),
                                                  std::type_identity_t<Arguments>... arguments) {
  T* object = nullptr;
  check(make(&object, arguments...));
  return {object, destroy};
}

void set(cublasLtMatmulDesc_t product, cublasLtMatmulDescAttributes_t key, auto value) {
  check(cublasLtMatmulDescSetAttribute(product, key, &value, sizeof value));
}

void set(cublasLtMatmulPreference_t wish, cublasLtMatmulPreferenceAttributes_t key, auto value) {
  check(cublasLtMatmulPreferenceSetAttribute(wish, key, &value, sizeof value));
}

}  // namespace

CublasLt::CublasLt(cudaStream_t stream) : stream_(stream) {
  require_fp8();
  handle_ = create(cublasLtCreate, cublasLtDestroy);
  void* workspace = nullptr;
  check(cudaMalloc(&workspace, workspace_bytes));
  workspace_.reset(workspace);
}

void CublasLt::set_scales(Plan const& plan, Operand a, Operand b) {
  set(plan.product.get(), CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, a.inverse_scale);
  set(plan.product.get(), CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, b.inverse_scale);
}

CublasLt::Plan CublasLt::make_plan(Operand a, Operand b, int depth) const {
  auto const layout = [](cudaDataType type, int rows, int columns) {
    return create(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy, type,
                  static_cast<std::uint64_t>(rows), static_cast<std::uint64_t>(columns), rows);
  };
  Plan plan{
      create(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy, CUBLAS_COMPUTE_32F, CUDA_R_32F),
      layout(a.type, depth, a.columns), layout(b.type, depth, b.columns),
      layout(CUDA_R_16BF, a.columns, b.columns)};
  set(plan.product.get(), CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  set_scales(plan, a, b);

  auto const wish = create(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy);
  set(wish.get(), CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{workspace_bytes});
  // The other ways to split a sum round its parts to bf16.
  set(wish.get(), CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  // Otherwise an algorithm may count on 256 bytes, which the engine's tensors need not have.
  for (auto const key :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
    set(wish.get(), key, std::uint32_t{16});

  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  cublasStatus_t const status =
      cublasLtMatmulAlgoGetHeuristic(handle_.get(), plan.product.get(), plan.a.get(), plan.b.get(),
                                     plan.c.get(), plan.c.get(), wish.get(), 1, &best, &found);
  if (status != CUBLAS_STATUS_SUCCESS || found == 0) {
    throw std::runtime_error("cuBLASLt has no fp8 product with m = " + std::to_string(a.columns) +
                             ", n = " + std::to_string(b.columns) + " and k = " +
                             std::to_string(depth) + " (" + cublasLtGetStatusName(status) + ")");
  }
  plan.algorithm = best.algo;
  return plan;
}

void CublasLt::run(Operand a, Operand b, int depth, keel::bfloat16* c) {
  std::tuple const key(a.type, b.type, a.columns, b.columns, depth);
  if (!plans_.contains(key)) plans_.emplace(key, make_plan(a, b, depth));
  Plan const& plan = plans_.at(key);
  set_scales(plan, a, b);
  float const one = 1;
  float const zero = 0;
  check(cublasLtMatmul(handle_.get(), plan.product.get(), &one, a.codes, plan.a.get(), b.codes,
                       plan.b.get(), &zero, c, plan.c.get(), c, plan.c.get(), &plan.algorithm,
                       workspace_.get(), workspace_bytes, stream_));
}

}  // namespace gpt
