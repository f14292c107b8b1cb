// Strided views, which make slices, transposes, broadcasts and most reshapes free.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "mil/ir.h"

namespace ane::emulator {

struct Axis {
  size_t size, stride;  // In elements.
  bool operator==(const Axis&) const = default;
};

struct View {
  // Row-major, with the runs of the last axis `row_stride` apart.
  static View Rows(int buffer, const mil::Shape& shape, size_t row_stride);

  size_t count() const;
  // The same elements in the same order, with the fewest axes, but at least one.
  View Collapsed() const;
  View BroadcastTo(const mil::Shape& shape) const;
  View Permuted(std::span<const size_t> order) const;
  // Empty if the elements would have to move.
  std::optional<View> Reshaped(const mil::Shape& shape) const;
  // The position in the buffer of the element whose row-major index is `index`.
  size_t PositionOf(size_t index) const;

  bool operator==(const View&) const = default;

  int buffer = -1;
  size_t offset = 0;
  std::vector<Axis> axes;
};

// Cuts the `count` elements from row-major index `begin` of a collapsed view into runs along its last axis,
// and calls `visit(position in the buffer, elements before the run, length of the run)` for each.
template <class Visit>
void ForEachRun(const View& view, size_t begin, size_t count, Visit visit) {
  std::array<size_t, 2 * mil::kMaxRank> index;  // `tile` doubles the rank.
  const size_t last = view.axes.size() - 1;
  size_t position = view.offset;
  for (size_t axis = last + 1; axis-- > 0; begin /= view.axes[axis].size) {
    index[axis] = begin % view.axes[axis].size;
    position += index[axis] * view.axes[axis].stride;
  }
  for (size_t done = 0; done < count;) {
    const size_t length = std::min(count - done, view.axes[last].size - index[last]);
    visit(position, done, length);
    done += length;
    for (size_t axis = last; axis > 0; --axis) {
      position += view.axes[axis - 1].stride - index[axis] * view.axes[axis].stride;
      index[axis] = 0;
      if (index[axis - 1] + 1 < view.axes[axis - 1].size) {
        ++index[axis - 1];
        break;
      }
      position -= view.axes[axis - 1].stride;
    }
  }
}

}  // namespace ane::emulator
