// Compiles ANE_KERNELS once for each instruction set: see simd.h. Kernels avoid lambdas, to which some
// compilers do not apply the target.

namespace baseline {
#include "base/simd.inc"
#include ANE_KERNELS
}  // namespace baseline

#if defined(__x86_64__)
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

namespace avx2 {
#define ANE_AVX2
#include "base/simd.inc"
#include ANE_KERNELS
#undef ANE_AVX2
}  // namespace avx2

#if defined(__clang__)
#pragma clang attribute pop
#pragma clang attribute push(__attribute__((target("avx512bw,avx512dq,avx512vl,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512bw,avx512dq,avx512vl")
#endif

namespace avx512 {
#define ANE_AVX512
#include "base/simd.inc"
#include ANE_KERNELS
#undef ANE_AVX512
}  // namespace avx512

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
#endif

#undef ANE_KERNELS
