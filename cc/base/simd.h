// Vectorized kernels are written once, in an .inc file, against the types of simd.inc. A source file includes
// this header, and then, inside its own namespace,
//
//   #define ANE_KERNELS "path/of/kernels.inc"
//   #include "base/each_isa.inc"
//
// which compiles them once for each instruction set. ANE_BEST(Name) picks the best that this CPU can run.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "base/half_type.h"

#if defined(__x86_64__)
#include <immintrin.h>

namespace ane {

// Every CPU with AVX2 and FMA has F16C too, which older compilers cannot ask about.
inline bool HasAvx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
inline bool HasAvx512() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
}

}  // namespace ane

#define ANE_BEST(...) \
  (::ane::HasAvx512() ? avx512::__VA_ARGS__ : ::ane::HasAvx2() ? avx2::__VA_ARGS__ : baseline::__VA_ARGS__)
#else
#if defined(__aarch64__)
#include <arm_neon.h>
#endif
#define ANE_BEST(...) (baseline::__VA_ARGS__)
#endif
