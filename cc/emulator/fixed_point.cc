#include "emulator/fixed_point.h"

#include <bit>
#include <vector>

#include "base/buffer.h"
#include "base/parallel.h"
#include "base/simd.h"

// A double that holds kOrigin plus a sum has a spacing of 2^-16, so adding a product to it rounds that
// product as the accumulator does, in one multiply-add. The hardware would break ties to even. So each left
// operand is nudged away from zero, by too little to change anything else, and little enough to keep products
// exact.
namespace ane::emulator::fixed_point {
namespace {

constexpr double kOrigin = 0x1.8p36, kStep = 0x1p-16, kLimit = 32768;
constexpr uint64_t kNudge = uint64_t{1} << 12;  // 2^-40 of the operand's power of two.
constexpr double kInfinite = std::numeric_limits<double>::infinity();

constexpr size_t kLeftLines = 4, kRightLines = 8;  // The rows and columns of the sums kept in registers.
constexpr size_t kStretch = 32;  // Terms between two looks at how near the sums are to the limit.
constexpr size_t kTileRows = 256, kTileColumns = 32;

struct LeftTerm {
  double value;  // Nudged.
  double least;  // Right operands of a smaller magnitude are dropped.
};

// A few rows of the left operand or columns of the right, interleaved term by term.
template <class Term>
struct Panel {
  Term* terms;
  double* norms;  // For each stretch, the largest L2 norm of a line.
};

#define ANE_KERNELS "emulator/fixed_point.inc"
#include "base/each_isa.inc"

double PowerOfTwo(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

int ExponentOf(Half bits) { return std::max(bits >> 10 & 31, 1) - 15; }

double ValueOf(Half bits, Reading reading) {
  const bool is_normal = (bits & 0x7c00) != 0;
  const int fraction = bits & 0x3ff, sign = 1 - (bits >> 15) * 2;
  const int significand = is_normal ? 0x400 + fraction : reading == Reading::kFlushed ? 0 : fraction;
  return sign * significand * PowerOfTwo(ExponentOf(bits) - 10);
}

void SetTerm(double value, Half, double& term) { term = value; }

void SetTerm(double value, Half bits, LeftTerm& term) {
  const int least_exponent = -16 - ExponentOf(bits);
  term = {value == 0 ? 0 : std::bit_cast<double>(std::bit_cast<uint64_t>(value) | kNudge),
          least_exponent > -14 ? PowerOfTwo(least_exponent) : 0};
}

// Some lines of an operand, decoded into panels. The last panel is filled up with zeros.
template <class Term, size_t kLines>
class Panels {
 public:
  // `along_rows` says whether a line is one of the stored rows.
  Panels(const Matrix& matrix, bool along_rows, size_t first, size_t lines, size_t length)
      : count(CeilDiv(lines, kLines)),
        length_(length),
        stretches_(CeilDiv(length, kStretch)),
        terms_(term_buffer_.Reserve<Term>(count * length * kLines)),
        norms_(norm_buffer_.Reserve<double>(count * stretches_)) {
    const size_t line_stride = along_rows ? matrix.stride : 1, term_stride = along_rows ? 1 : matrix.stride;
    for (size_t stretch = 0; stretch < stretches_; ++stretch) {
      const size_t begin = stretch * kStretch, end = std::min(length, begin + kStretch);
      for (size_t line = 0; line < count * kLines; ++line) {
        const Panel<Term> panel = (*this)[line / kLines];
        double squares = 0;
        for (size_t i = begin; i < end; ++i) {
          const Half bits = line < lines ? matrix.halves[(first + line) * line_stride + i * term_stride] : 0;
          const double value = ValueOf(bits, matrix.reading);
          SetTerm(value, bits, panel.terms[i * kLines + line % kLines]);
          squares += value * value;
        }
        panel.norms[stretch] = std::max(line % kLines ? panel.norms[stretch] : 0, std::sqrt(squares));
      }
    }
  }

  Panel<Term> operator[](size_t i) const { return {terms_ + i * length_ * kLines, norms_ + i * stretches_}; }

  const size_t count;

 private:
  const size_t length_, stretches_;
  Buffer term_buffer_, norm_buffer_;
  Term* const terms_;
  double* const norms_;
};

float TowardZero(double sum) {
  constexpr uint64_t kBeyondFloat = (uint64_t{1} << 29) - 1;
  return static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(sum) & ~kBeyondFloat));
}

// Computes the rows of `band`, whose columns and values are not set yet.
void MultiplyBand(const Product& product, ProductTile band,
                  const std::function<void(const ProductTile&)>& consume) {
  const auto sum_panels = ANE_BEST(SumPanels);
  const Panels<LeftTerm, kLeftLines> left(product.a, !product.a.transposed, band.row, band.rows, product.k);
  ParallelFor(product.n, kTileColumns, [&](size_t first, size_t end) {
    const size_t columns = end - first;
    const Panels<double, kRightLines> right(product.b, product.b.transposed, first, columns, product.k);
    std::vector<float> values(band.rows * columns);
    for (size_t row = 0; row < band.rows; row += kLeftLines) {
      for (size_t column = 0; column < columns; column += kRightLines) {
        double sums[kLeftLines][kRightLines];
        sum_panels(left[row / kLeftLines], right[column / kRightLines], product.k, sums);
        for (size_t i = 0; i < std::min(kLeftLines, band.rows - row); ++i) {
          for (size_t j = 0; j < std::min(kRightLines, columns - column); ++j)
            values[(row + i) * columns + column + j] = TowardZero(sums[i][j]);
        }
      }
    }
    consume({band.product, band.row, first, band.rows, columns, values.data()});
  });
}

}  // namespace
}  // namespace ane::emulator::fixed_point

namespace ane::emulator {

void FixedPointGemm(std::span<const Product> batch, const std::function<void(const ProductTile&)>& consume) {
  using fixed_point::kTileRows;
  std::vector<ProductTile> bands;
  for (size_t i = 0; i < batch.size(); ++i) {
    for (size_t row = 0; row < batch[i].m; row += kTileRows)
      bands.push_back({i, row, 0, std::min(kTileRows, batch[i].m - row), 0, nullptr});
  }
  ParallelFor(bands.size(),
              [&](size_t i) { fixed_point::MultiplyBand(batch[bands[i].product], bands[i], consume); });
}

}  // namespace ane::emulator
