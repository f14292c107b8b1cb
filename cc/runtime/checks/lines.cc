#include "runtime/checks/lines.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/checks/discrepancy.h"

namespace ane {
namespace {

constexpr int64_t kShortestLine = 8;  // Fewer elements may all be small by chance.
constexpr double kFaint = 0x1p-6;     // Of the result's size.
// More than a signal may grow without a check, so that every new line of zeros gets one.
constexpr double kSignalPerZeroLine = 3;

// A float32 array whose last axis runs along the rows.
struct Grid {
  explicit Grid(const Array& array)
      : values(array.as<float>()),
        width(array.shape.empty() ? 1 : array.shape.back()),
        height(width ? array.count() / width : 0) {}

  const float* Row(int64_t i) const { return values + i * width; }
  bool HasLongRows() const { return width >= kShortestLine; }
  bool HasLongColumns() const { return height >= kShortestLine; }

  const float* values;
  int64_t width, height;
};

// The peaks of the rows in which no element reaches `enough`.
void AddFaintRows(const Grid& grid, float enough, std::vector<float>& peaks) {
  for (int64_t i = 0; i < grid.height; ++i) {
    float peak = 0;
    for (int64_t j = 0; j < grid.width && peak < enough; ++j) {
      peak = std::max(peak, std::abs(grid.Row(i)[j]));
    }
    if (peak < enough) peaks.push_back(peak);
  }
}

void AddFaintColumns(const Grid& grid, float enough, std::vector<float>& peaks) {
  std::vector<float> so_far(grid.width);
  std::vector<int64_t> faint(grid.width);
  std::iota(faint.begin(), faint.end(), 0);
  for (int64_t i = 0; i < grid.height && !faint.empty(); ++i) {
    for (int64_t j : faint) so_far[j] = std::max(so_far[j], std::abs(grid.Row(i)[j]));
    std::erase_if(faint, [&](int64_t j) { return so_far[j] >= enough; });
  }
  for (int64_t j : faint) peaks.push_back(so_far[j]);
}

// The root mean square of `a - b`, or of `a` alone, in each row and then in each column.
std::vector<double> LineSizes(const Array& a, const Array* b = nullptr) {
  const Grid grid(a);
  std::vector<double> rows(grid.height), columns(grid.width), sizes;
  for (int64_t i = 0; i < grid.height; ++i) {
    for (int64_t j = 0; j < grid.width; ++j) {
      const double x = double{grid.Row(i)[j]} - (b ? b->as<float>()[i * grid.width + j] : 0);
      rows[i] += x * x, columns[j] += x * x;
    }
  }
  const auto add = [&](const std::vector<double>& squares, int64_t length) {
    for (double total : squares) sizes.push_back(std::sqrt(total / length));
  };
  if (grid.HasLongRows()) add(rows, grid.width);
  if (grid.HasLongColumns()) add(columns, grid.height);
  return sizes;
}

}  // namespace

std::vector<double> SignalsOfLines(const Array& result, double peak) {
  const Grid grid(result);
  const float enough = kFaint * peak;
  std::vector<float> faint;
  if (grid.HasLongRows()) AddFaintRows(grid, enough, faint);
  if (grid.HasLongColumns()) AddFaintColumns(grid, enough, faint);
  const size_t zeros = std::erase(faint, 0.0f);
  return {faint.empty() ? 0 : std::log2(double{enough} / std::ranges::min(faint)),
          kSignalPerZeroLine * zeros};
}

double WorstLine(const Array& result, const Array& reference, Arrays moved, bool has_corners) {
  const std::vector<double> sizes = LineSizes(reference), errors = LineSizes(result, &reference);
  std::vector<double> noise(sizes.size());
  for (const Array& other : moved) {
    std::ranges::transform(noise, LineSizes(other, &reference), noise.begin(), std::ranges::max);
  }
  const double mean_size = std::reduce(sizes.begin(), sizes.end()) / std::max<size_t>(sizes.size(), 1);
  double worst = 0;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const bool is_noise = !(noise[i] < kPlainlyWrong * sizes[i]);  // As is a line that is truly zero.
    if (is_noise || (has_corners && sizes[i] > kFaint * mean_size)) continue;
    worst = std::max(worst, (errors[i] - noise[i]) / sizes[i]);
  }
  return worst;
}

}  // namespace ane
