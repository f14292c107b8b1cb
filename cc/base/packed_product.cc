#include "base/packed_product.h"

#include "base/buffer.h"
#include "base/simd.h"

namespace ane {
#if defined(__x86_64__)
namespace {

// A block of `a` fills half the second-level cache, and a panel of `b` half the first.
constexpr size_t kBlockRows = 264, kBlockDepth = 256, kStripColumns = 128;
constexpr size_t kLineBytes = 64;

// A part of an operand: `lanes` rows of `a` or columns of `b`, over `depth` steps of the contraction.
struct Part {
  Part(const Matrix& matrix, bool along_depth, size_t lane, size_t step, size_t lanes, size_t depth)
      : matrix(matrix),
        along_depth(along_depth),
        offset(along_depth ? lane * matrix.stride + step : step * matrix.stride + lane),
        lanes(lanes),
        depth(depth) {}

  const Matrix& matrix;
  bool along_depth;  // Whether that is how stored rows run.
  size_t offset, lanes, depth;
};

// A panel is [depth, width]. Packing writes whole vectors, and so a little past its end.
constexpr size_t PanelFloats(size_t depth, size_t width) { return RoundUp(depth, 8) * width + 16; }

#define ANE_KERNELS "base/packed_product.inc"
#include "base/each_isa.inc"

// Asks for a part a few lines at a time, so that memory delivers it while the previous one is multiplied.
class Prefetcher {
 public:
  Prefetcher(const Part& part, size_t installments) {
    const size_t element_bytes = part.matrix.halves ? sizeof(Half) : sizeof(float);
    const void* const base =
        part.matrix.halves ? static_cast<const void*>(part.matrix.halves) : part.matrix.floats;
    row_ = reinterpret_cast<uintptr_t>(base) + part.offset * element_bytes;
    stride_bytes_ = part.matrix.stride * element_bytes;
    row_bytes_ = (part.along_depth ? part.depth : part.lanes) * element_bytes;
    rows_ = part.along_depth ? part.lanes : part.depth;
    lines_ = CeilDiv(rows_ * CeilDiv(row_bytes_, kLineBytes), installments);
  }

  void Advance() {
    for (size_t i = 0; i < lines_ && rows_ > 0; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(row_ + at_), 0, 2);
      if ((at_ += kLineBytes) >= row_bytes_) at_ = 0, row_ += stride_bytes_, --rows_;
    }
  }

 private:
  uintptr_t row_;
  size_t stride_bytes_, row_bytes_, rows_, lines_, at_ = 0;
};

// c[kRows, kColumns] = alpha * (a panel of `a` by a panel of `b`), plus c if `add`. The sums fill the
// registers.
template <size_t kRows, size_t kColumns>
[[gnu::always_inline]] inline void MultiplyPanels(size_t depth, const float* a, const float* b, float alpha,
                                                  bool add, float* c, size_t c_stride) {
  constexpr size_t kWidth = kColumns / 2;
  typedef float Vector __attribute__((vector_size(4 * kWidth), aligned(4), may_alias));
  Vector sums[kRows][2] = {};
#pragma GCC unroll 12
  for (size_t i = 0; i < kRows; ++i) {
    __builtin_prefetch(c + i * c_stride, 1);
    __builtin_prefetch(c + i * c_stride + kColumns - 1, 1);
  }
#pragma GCC unroll 4
  for (const float* const end = a + depth * kRows; a != end; a += kRows, b += kColumns) {
    const Vector left = *(const Vector*)b, right = *(const Vector*)(b + kWidth);
#pragma GCC unroll 12
    for (size_t i = 0; i < kRows; ++i) {
      sums[i][0] += a[i] * left;
      sums[i][1] += a[i] * right;
    }
  }
#pragma GCC unroll 12
  for (size_t i = 0; i < kRows; ++i) {
#pragma GCC unroll 2
    for (size_t j = 0; j < 2; ++j) {
      Vector* const to = (Vector*)(c + i * c_stride + j * kWidth);
      *to = alpha * sums[i][j] + (add ? *to : Vector{});
    }
  }
}

struct Kernel {
  size_t rows, columns;
  void (*multiply)(size_t, const float*, const float*, float, bool, float*, size_t);
};

[[gnu::target("avx2,fma")]] void MultiplyAvx2(size_t depth, const float* a, const float* b, float alpha,
                                              bool add, float* c, size_t c_stride) {
  MultiplyPanels<6, 16>(depth, a, b, alpha, add, c, c_stride);
}

[[gnu::target("avx512f,fma")]] void MultiplyAvx512(size_t depth, const float* a, const float* b, float alpha,
                                                   bool add, float* c, size_t c_stride) {
  MultiplyPanels<12, 32>(depth, a, b, alpha, add, c, c_stride);
}

// Multiplies a packed block of `a` by a packed strip of `b`, into the [rows, columns] at `c`.
void MultiplyStrip(const Kernel& kernel, const Product& p, const float* a, const float* b, size_t depth,
                   bool add, float* c, size_t rows, size_t columns, const Part& next) {
  Prefetcher prefetcher(next, CeilDiv(rows, kernel.rows) * CeilDiv(columns, kernel.columns));
  for (size_t j = 0; j < columns; j += kernel.columns, b += PanelFloats(depth, kernel.columns)) {
    const float* a_panel = a;
    for (size_t i = 0; i < rows; i += kernel.rows, a_panel += PanelFloats(depth, kernel.rows)) {
      prefetcher.Advance();
      float* const to = c + i * p.c_stride + j;
      const size_t height = std::min(kernel.rows, rows - i), width = std::min(kernel.columns, columns - j);
      if (height == kernel.rows && width == kernel.columns) {
        kernel.multiply(depth, a_panel, b, p.alpha, add, to, p.c_stride);
        continue;
      }
      float edge[12][32] = {};
      for (size_t r = 0; add && r < height; ++r) std::copy_n(to + r * p.c_stride, width, edge[r]);
      kernel.multiply(depth, a_panel, b, p.alpha, add, edge[0], std::size(edge[0]));
      for (size_t r = 0; r < height; ++r) std::copy_n(edge[r], width, to + r * p.c_stride);
    }
  }
}

}  // namespace

bool MultiplyPacked(const Product& p) {
  if (!HasAvx2()) return false;
  const Kernel kernel =
      __builtin_cpu_supports("avx512f") ? Kernel{12, 32, MultiplyAvx512} : Kernel{6, 16, MultiplyAvx2};
  thread_local Buffer a_scratch, b_scratch;
  float* const a = a_scratch.Reserve<float>(kBlockRows / kernel.rows * PanelFloats(kBlockDepth, kernel.rows));
  float* const b =
      b_scratch.Reserve<float>(kStripColumns / kernel.columns * PanelFloats(kBlockDepth, kernel.columns));
  const size_t block_rows = RoundUp(CeilDiv(p.m, CeilDiv(p.m, kBlockRows)), kernel.rows);
  const auto strip = [&](size_t column, size_t step) {
    return Part(p.b, p.b.transposed, column, step, std::min(kStripColumns, p.n - column),
                std::min(kBlockDepth, p.k - step));
  };
  for (size_t row = 0; row < p.m; row += block_rows) {
    const size_t rows = std::min(block_rows, p.m - row);
    for (size_t step = 0; step < p.k; step += kBlockDepth) {
      const size_t depth = std::min(kBlockDepth, p.k - step);
      avx2::Pack(Part(p.a, !p.a.transposed, row, step, rows, depth), kernel.rows, a);
      for (size_t column = 0; column < p.n; column += kStripColumns) {
        const Part current = strip(column, step);
        avx2::Pack(current, kernel.columns, b);
        MultiplyStrip(kernel, p, a, b, depth, step > 0 || p.accumulate, p.c + row * p.c_stride + column, rows,
                      current.lanes,
                      column + kStripColumns < p.n ? strip(column + kStripColumns, step)
                                                   : strip(0, (step + depth) % p.k));
      }
    }
  }
  return true;
}
#else
bool MultiplyPacked(const Product&) { return false; }
#endif

}  // namespace ane
