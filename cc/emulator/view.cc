#include "emulator/view.h"

namespace ane::emulator {

View View::Rows(int buffer, const mil::Shape& shape, size_t row_stride) {
  View view{buffer, 0, std::vector<Axis>(shape.size())};
  size_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    view.axes[axis] = {static_cast<size_t>(shape[axis]), stride};
    stride = axis + 1 == shape.size() ? row_stride : stride * shape[axis];
  }
  return view;
}

size_t View::count() const {
  size_t count = 1;
  for (const Axis& axis : axes) count *= axis.size;
  return count;
}

View View::Collapsed() const {
  View view{buffer, offset, {}};
  for (const Axis& axis : axes) {
    if (axis.size == 1) continue;
    if (!view.axes.empty() && view.axes.back().stride == axis.size * axis.stride) {
      view.axes.back() = {view.axes.back().size * axis.size, axis.stride};
    } else {
      view.axes.push_back(axis);
    }
  }
  if (view.axes.empty()) view.axes.push_back({1, 1});
  return view;
}

View View::BroadcastTo(const mil::Shape& shape) const {
  View view = *this;
  view.axes.insert(view.axes.begin(), shape.size() - axes.size(), {1, 0});
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (view.axes[axis].size == 1) view.axes[axis] = {static_cast<size_t>(shape[axis]), 0};
  }
  return view;
}

View View::Permuted(std::span<const size_t> order) const {
  View view{buffer, offset, {}};
  for (size_t axis : order) view.axes.push_back(axes[axis]);
  return view;
}

std::optional<View> View::Reshaped(const mil::Shape& shape) const {
  std::vector<Axis> rest = Collapsed().axes;
  View view{buffer, offset, std::vector<Axis>(shape.size())};
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (rest.back().size == 1 && rest.size() > 1) rest.pop_back();
    const size_t size = shape[axis];
    if (rest.back().size % size != 0) return std::nullopt;
    view.axes[axis] = {size, rest.back().stride};
    rest.back() = {rest.back().size / size, rest.back().stride * size};
  }
  return view;
}

size_t View::PositionOf(size_t index) const {
  size_t position = offset;
  for (size_t axis = axes.size(); axis-- > 0; index /= axes[axis].size) {
    position += index % axes[axis].size * axes[axis].stride;
  }
  return position;
}

}  // namespace ane::emulator
