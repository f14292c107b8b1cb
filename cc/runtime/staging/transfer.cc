#include "runtime/staging/transfer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>

#include "base/half.h"
#include "base/parallel.h"
#include "device/device.h"
#include "runtime/staging/packed.h"

namespace ane {
namespace {

constexpr int64_t kElementsPerPiece = 1 << 15;

int64_t CountElements(const Layout& layout) {
  int64_t count = 0;
  for (const Tile& tile : layout) count += tile.channels * tile.rows * tile.columns;
  return count;
}

size_t RowBytes(int64_t columns, Format format) {
  return format == Format::kHalf ? RowStrideBytes(columns) : columns * sizeof(float);
}

// One row of a slot. Its first `count` elements pair with those of the buffer from `index` on.
struct Row {
  size_t tile;
  int64_t position;  // Among all the slot's rows.
  int64_t index;
  size_t count;  // Zero below the window.
};

std::byte* Address(const Storage& storage, const Layout& layout, const Row& row) {
  return static_cast<std::byte*>(storage.bases[row.tile]) +
         row.position * RowBytes(layout[row.tile].slot_columns, storage.format);
}

struct RowsMeasurement : Measurement {
  double largest_row = 0;  // The largest sum of squares in one.
  double row_peaks = 0;    // The sum of the squares of their peaks.

  void Merge(const RowsMeasurement& other) {
    Measurement::Merge(other);
    largest_row = std::max(largest_row, other.largest_row);
    row_peaks += other.row_peaks;
  }
  void Add(const Measurement& row) { Merge({row, row.sum_squares, double{row.peak} * row.peak}); }
};

// Calls `visit(row, scratch)` for every row of every slot, and merges the results in a fixed order.
template <class Visit>
RowsMeasurement ForEachRow(const Layout& layout, Visit visit) {
  struct Piece {
    size_t tile;
    int64_t begin, end;
    RowsMeasurement measured;
  };
  std::vector<Piece> pieces;
  for (size_t i = 0; i < layout.size(); ++i) {
    const int64_t rows = layout[i].channels * layout[i].slot_rows;
    const int64_t grain = std::max<int64_t>(1, kElementsPerPiece / layout[i].slot_columns);
    for (int64_t at = 0; at < rows; at += grain) pieces.push_back({i, at, std::min(rows, at + grain), {}});
  }
  ParallelFor(pieces.size(), [&](size_t i) {
    Piece& piece = pieces[i];
    const Tile& tile = layout[piece.tile];
    std::vector<float> scratch;
    RowsMeasurement measured;
    int64_t c = piece.begin / tile.slot_rows, r = piece.begin % tile.slot_rows;
    for (int64_t position = piece.begin; position < piece.end; ++position) {
      const int64_t index = tile.offset + c * tile.channel_stride + r * tile.row_stride;
      const size_t count = r < tile.rows ? tile.columns : 0;
      measured.Add(visit(Row{piece.tile, position, count ? index : 0, count}, scratch));
      if (++r == tile.slot_rows) r = 0, ++c;
    }
    piece.measured = measured;
  });
  RowsMeasurement total;
  for (const Piece& piece : pieces) total.Merge(piece.measured);
  return total;
}

const float* Widen(const Array& from, const Row& row, std::vector<float>& scratch) {
  return AsFloat32(from, row.index, row.count, scratch);
}

// A power of two as two factors, since it may lie outside float32's range while its products do not.
struct Scale {
  explicit Scale(int exponent) {
    const int near = std::clamp(exponent, -100, 100);
    first = std::ldexp(1.0f, near);
    rest = std::ldexp(1.0f, std::clamp(exponent - near, -126, 127));
  }
  void Apply(const float* from, float* to, size_t count) const {
    for (size_t i = 0; i < count; ++i) to[i] = from[i] * first * rest;
  }
  void Apply(const float* from, Half* to, size_t count, std::vector<float>& scratch) const {
    if (rest == 1) return FloatToHalf(from, to, count, first);
    scratch.resize(count);  // `from` may be here already.
    Apply(from, scratch.data(), count);
    FloatToHalf(scratch.data(), to, count);
  }
  Measurement Apply(const Half* from, float* to, size_t count) const {
    const Measurement measured = HalfToFloatMeasured(from, to, count, first);
    for (size_t i = 0; rest != 1 && i < count; ++i) to[i] *= rest;
    return measured;
  }

  float first, rest;
};

double SkewOf(const Array& array, double rms) {
  constexpr double kUsualSkew = 2;  // The rms of normal numbers is 1.5 times their median magnitude.
  constexpr int64_t kMostChannels = 1 << 16;
  const bool is_vector = !array.shape.empty() && std::ranges::max(array.shape) == array.count();
  if (!is_vector || array.count() > kMostChannels) return 1;
  std::vector<float> scratch, sizes;
  for (float x : std::span(AsFloat32(array, 0, array.count(), scratch), array.count())) {
    if (std::abs(x) > 0) sizes.push_back(std::abs(x));
  }
  if (sizes.empty()) return 1;
  const auto median = sizes.begin() + sizes.size() / 2;
  std::ranges::nth_element(sizes, median);
  return std::max(1.0, rms / *median / kUsualSkew);
}

std::optional<Magnitude> MagnitudeOf(const Array& from, const Layout& layout,
                                     const RowsMeasurement& measured) {
  if (measured.non_finite) return std::nullopt;
  const double peak = measured.peak, count = std::max<int64_t>(1, CountElements(layout));
  // Exact sums obey these bounds; ones whose squares left float32's range may not.
  Magnitude magnitude{peak,
                      std::clamp(std::sqrt(measured.sum_squares / count), peak / std::sqrt(count), peak)};
  for (const Tile& tile : layout) magnitude.row_length = std::max(magnitude.row_length, tile.columns);
  magnitude.column_norm = std::sqrt(measured.row_peaks);
  const auto has_full_rows = [&](const Tile& tile) { return tile.columns == magnitude.row_length; };
  if (peak > 0x1p-50 && std::ranges::all_of(layout, has_full_rows))
    magnitude.row_norm = std::sqrt(measured.largest_row);
  magnitude.skew = SkewOf(from, magnitude.rms);
  return magnitude;
}

// Zeroes the row from the end of its window to the start of the next row.
void Pad(const Storage& to, const Layout& layout, const Row& row) {
  const size_t used = row.count * (to.format == Format::kHalf ? sizeof(Half) : sizeof(float));
  const size_t all = RowBytes(layout[row.tile].slot_columns, to.format);
  if (used < all) std::memset(Address(to, layout, row) + used, 0, all - used);
}

Measurement ReadHalves(const Half* stored, const Row& row, const Scale& scale, const Array* to) {
  if (to && to->type == Array::Type::kF32) return scale.Apply(stored, to->as<float>() + row.index, row.count);
  if (to) std::copy_n(stored, row.count, to->as<Half>() + row.index);
  return Measure(stored, row.count);
}

Measurement ReadFloats(const float* stored, const Row& row, const Scale& scale, const Array* to) {
  if (to) scale.Apply(stored, to->as<float>() + row.index, row.count);
  return {};
}

}  // namespace

const float* AsFloat32(const Array& from, int64_t index, size_t count, std::vector<float>& scratch) {
  if (from.type == Array::Type::kF32) return from.as<float>() + index;
  scratch.resize(count);
  if (from.type == Array::Type::kF16) {
    HalfToFloat(from.as<Half>() + index, scratch.data(), count);
  } else if (IsPacked(from)) {
    Unpack(from, index, count, scratch.data());
  } else if (from.type == Array::Type::kBF16) {
    std::transform(from.as<uint16_t>() + index, from.as<uint16_t>() + index + count, scratch.data(),
                   [](uint32_t bits) { return std::bit_cast<float>(bits << 16); });
  } else {
    std::transform(from.as<uint8_t>() + index, from.as<uint8_t>() + index + count, scratch.data(),
                   [](uint8_t truth) { return truth ? 1.0f : 0.0f; });
  }
  return scratch.data();
}

void CheckArray(const Array& buffer, const Layout& layout) {
  if (buffer.type == Array::Type::kU32 || buffer.type == Array::Type::kOther) {
    throw std::invalid_argument("expected f32, f16, bf16 or pred, got " + Describe({&buffer, 1}));
  }
  for (const Tile& tile : layout) {
    const int64_t end = tile.offset + (tile.channels - 1) * tile.channel_stride +
                        (tile.rows - 1) * tile.row_stride + tile.columns;
    if (tile.rows > 0 && tile.columns > 0 && end > buffer.count()) {
      throw std::invalid_argument("a window needs " + std::to_string(end) + " elements, got " +
                                  Describe({&buffer, 1}));
    }
  }
}

size_t SlotBytes(const Slot& slot, Format format) {
  return slot.channels * slot.rows * RowBytes(slot.columns, format);
}

size_t LayoutBytes(const Layout& layout, Format format) {
  size_t size_bytes = 0;
  for (const Tile& tile : layout) size_bytes += SlotBytes(tile.slot(), format);
  return size_bytes;
}

bool IsStagedForm(const Array& array, const Layout& layout) {
  if (array.type != Array::Type::kF16 || layout.size() != 1) return false;
  const Tile& tile = layout.front();
  const bool has_dense_rows = RowStrideBytes(tile.slot_columns) == tile.columns * sizeof(Half) &&
                              (tile.rows == 1 || tile.row_stride == tile.columns);
  const bool has_dense_channels =
      tile.channels == 1 || (tile.slot_rows == tile.rows && tile.channel_stride == tile.rows * tile.columns);
  return tile.offset == 0 && has_dense_rows && has_dense_channels;
}

std::optional<Magnitude> Measure(const Array& from, const Layout& layout) {
  const RowsMeasurement measured = ForEachRow(layout, [&](const Row& row, std::vector<float>& scratch) {
    return Measure(Widen(from, row, scratch), row.count);
  });
  return MagnitudeOf(from, layout, measured);
}

void Stage(const Array& from, const Layout& layout, int exponent, const Storage& to) {
  const Scale scale(-exponent);
  ForEachRow(layout, [&](const Row& row, std::vector<float>& scratch) {
    const float* values = Widen(from, row, scratch);
    if (to.format == Format::kHalf) {
      scale.Apply(values, reinterpret_cast<Half*>(Address(to, layout, row)), row.count, scratch);
    } else {
      scale.Apply(values, reinterpret_cast<float*>(Address(to, layout, row)), row.count);
    }
    Pad(to, layout, row);
    return Measurement{};
  });
}

std::optional<Magnitude> MeasureAndStage(const Array& from, const Layout& layout, const Storage& to) {
  const RowsMeasurement measured = ForEachRow(layout, [&](const Row& row, std::vector<float>& scratch) {
    Half* halves = reinterpret_cast<Half*>(Address(to, layout, row));
    Pad(to, layout, row);
    return FloatToHalfMeasured(Widen(from, row, scratch), halves, row.count);
  });
  return MagnitudeOf(from, layout, measured);
}

double ReadBack(const Storage& from, const Layout& layout, int exponent, const Array* to) {
  if (to && CountElements(layout) < to->count()) {
    std::memset(to->data, 0, to->count() * (to->type == Array::Type::kF32 ? sizeof(float) : sizeof(Half)));
  }
  const Scale scale(exponent);
  const Measurement measured = ForEachRow(layout, [&](const Row& row, std::vector<float>&) {
    const std::byte* stored = Address(from, layout, row);
    return from.format == Format::kHalf ? ReadHalves(reinterpret_cast<const Half*>(stored), row, scale, to)
                                        : ReadFloats(reinterpret_cast<const float*>(stored), row, scale, to);
  });
  return measured.peak;
}

}  // namespace ane
