#pragma once

#if __cplusplus < 202002L
#error \
    "keel needs C++20: pass -std=c++20, or in CMake link keel::keel, and keel::cuda for .cu files."
#endif

// NOLINTBEGIN(modernize-macro-to-enum): they are for the preprocessor.
#define KEEL_VERSION_MAJOR 0
#define KEEL_VERSION_MINOR 2
#define KEEL_VERSION_PATCH 0
// NOLINTEND(modernize-macro-to-enum)

/// The release as one number that `#if` can compare: 1.2.3 is 10203.
#define KEEL_VERSION (KEEL_VERSION_MAJOR * 10000 + KEEL_VERSION_MINOR * 100 + KEEL_VERSION_PATCH)

/// Marks a function that runs on both back ends. Every policy member that a step calls needs it.
#if defined(__CUDACC__)
#define KEEL_HD __host__ __device__
#else
#define KEEL_HD
#endif

/// Forces inlining, which is what lets a generic formula take on its caller's instruction set.
#define KEEL_INLINE __attribute__((always_inline)) inline

// The same for a lambda.
#define KEEL_DETAIL_INLINED __attribute__((always_inline))

#if defined(__CUDA_ARCH__)
#define KEEL_DETAIL_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define KEEL_DETAIL_UNROLL
#else
#define KEEL_DETAIL_UNROLL _Pragma("GCC unroll 8")
#endif

// Lets a host-and-device template take host-only arguments. It also hides a policy that lacks
// KEEL_HD, so cuda/detail/policy_check.cuh calls every policy from device-only code.
#if defined(__NVCC__)
#define KEEL_DETAIL_ANY_SPACE _Pragma("nv_exec_check_disable")
#else
#define KEEL_DETAIL_ANY_SPACE
#endif
