// A BLAS whose every access the sanitizers can see, and which builds for any target.
#include <cstddef>

extern "C" [[gnu::visibility("default")]] void cblas_sgemm(int /*row_major*/, int transpose_a,
                                                           int transpose_b, int m, int n, int k, float alpha,
                                                           const float* a, int a_stride, const float* b,
                                                           int b_stride, float beta, float* c, int c_stride) {
  constexpr int kTranspose = 112;
  for (ptrdiff_t i = 0; i < m; ++i) {
    for (ptrdiff_t j = 0; j < n; ++j) {
      float sum = 0;
      for (ptrdiff_t l = 0; l < k; ++l) {
        sum += a[transpose_a == kTranspose ? l * a_stride + i : i * a_stride + l] *
               b[transpose_b == kTranspose ? j * b_stride + l : l * b_stride + j];
      }
      float& result = c[i * c_stride + j];
      result = alpha * sum + (beta == 0 ? 0 : beta * result);
    }
  }
}
