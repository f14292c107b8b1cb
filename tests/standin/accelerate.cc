// Accelerate: counts its calls and hands them to OpenBLAS.
#include <dlfcn.h>

#include <algorithm>

#include "control.h"

extern "C" void cblas_sgemm(int order, int transpose_a, int transpose_b, int m, int n, int k, float alpha,
                            const float* a, int a_stride, const float* b, int b_stride, float beta, float* c,
                            int c_stride) {
  static const auto sgemm = reinterpret_cast<decltype(&cblas_sgemm)>(
      dlsym(dlopen(standin_setting("openblas"), RTLD_NOW), "scipy_cblas_sgemm"));
  constexpr int kRowMajor = 101, kPlain = 111;
  const auto least_stride = [&](int transpose, int rows, int columns) {
    return std::max(1, (order == kRowMajor) == (transpose == kPlain) ? columns : rows);
  };
  if (a_stride < least_stride(transpose_a, m, k) || b_stride < least_stride(transpose_b, k, n) ||
      c_stride < least_stride(kPlain, m, n)) {
    return standin_violation("cblas_sgemm was given a stride that is too short");
  }
  standin_add("sgemm_calls", 1);
  standin_add("sgemm_flops", 2L * m * n * k);
  sgemm(order, transpose_a, transpose_b, m, n, k, alpha, a, a_stride, b, b_stride, beta, c, c_stride);
}
