#include "emulator/step_builder.h"

#include <algorithm>
#include <utility>

namespace ane::emulator {
namespace {

using mil::Shape;

constexpr size_t kMaxFusedNodes = 128;  // Bounds a step's scratch memory.

Shape SizesOf(const View& view) {
  Shape shape;
  for (const Axis& axis : view.axes) shape.push_back(axis.size);
  return shape;
}

}  // namespace

View StepBuilder::NewBuffer(Storage::Kind kind, size_t place, const Shape& shape, size_t row_stride) {
  schedule_.buffers.push_back({kind, place, static_cast<size_t>(mil::NumElements(shape))});
  ready_.push_back(0);
  return View::Rows(schedule_.buffers.size() - 1, shape, row_stride);
}

View StepBuilder::Dense(const Shape& shape) {
  return NewBuffer(Storage::Kind::kArena, 0, shape, shape.empty() ? 1 : shape.back());
}

View StepBuilder::Constant(const std::vector<Half>& values, const mil::Type& type) {
  const size_t place = schedule_.constants.size();
  schedule_.constants.insert(schedule_.constants.end(), values.begin(), values.end());
  return NewBuffer(Storage::Kind::kConstant, place, type.shape, type.columns());
}

View StepBuilder::Streamable(const View& view) {
  const View from = view.Collapsed();
  const auto unit =
      std::find_if(from.axes.begin(), from.axes.end(), [](Axis axis) { return axis.stride == 1; });
  if (unit == from.axes.end() || unit + 1 == from.axes.end()) return view;
  const View to = Dense(SizesOf(view));
  const size_t axis = unit - from.axes.begin();
  MarkWritten(to, Append(TransposeStep{from, *to.Reshaped(SizesOf(from)), axis}));
  return to;
}

View StepBuilder::Copied(const View& view) {
  const View streamable = Streamable(view);
  if (streamable != view) return streamable;
  const View to = Dense(SizesOf(view));
  Store(Read(view), to);
  return to;
}

View StepBuilder::Reshaped(const View& view, const Shape& shape) {
  const std::optional<View> in_place = view.Reshaped(shape);
  return in_place ? *in_place : *Copied(view).Reshaped(shape);
}

void StepBuilder::Multiply(const View& a, bool transpose_a, const View& b, bool transpose_b, const View& c,
                           bool has_taps) {
  MatmulStep step{MatrixOperand(a, transpose_a, c), MatrixOperand(b, transpose_b, c), c, has_taps};
  // Batch axes that share `b` and continue the rows of `a` and `c` make one taller product.
  for (size_t axis = c.axes.size() - 2; axis-- > 0;) {
    Axis &a_rows = step.a.axes.end()[-2], &c_rows = step.c.axes.end()[-2];
    if (step.b.axes[axis].stride != 0 || step.a.axes.back().stride != 1 ||
        step.a.axes[axis].stride != a_rows.size * a_rows.stride ||
        step.c.axes[axis].stride != c_rows.size * c_rows.stride) {
      continue;
    }
    a_rows.size = c_rows.size *= c.axes[axis].size;
    step.a.axes[axis].size = step.b.axes[axis].size = step.c.axes[axis].size = 1;
  }
  MarkWritten(c, Append(std::move(step)));
}

View StepBuilder::MatrixOperand(View view, bool transpose, const View& result) {
  const auto contiguous = [](const Axis& axis) { return axis.stride == 1 || axis.size == 1; };
  if (!contiguous(view.axes.end()[-1]) && !contiguous(view.axes.end()[-2])) view = Copied(view);
  if (transpose) std::swap(view.axes.end()[-1], view.axes.end()[-2]);
  const Axis rows = view.axes.end()[-2], columns = view.axes.back();
  view.axes.resize(view.axes.size() - 2);
  const Shape shape = SizesOf(result);
  view = view.BroadcastTo({shape.begin(), shape.end() - 2});
  view.axes.insert(view.axes.end(), {rows, columns});
  return view;
}

bool StepBuilder::HasRoom(int step, size_t count) const {
  const auto* map = std::get_if<MapStep>(&schedule_.steps[step]);
  return map && map->count == count && map->nodes.size() < kMaxFusedNodes;
}

int StepBuilder::OpenMap(int earliest, size_t count) {
  const int last = static_cast<int>(schedule_.steps.size()) - 1;
  return last >= earliest && HasRoom(last, count) ? last : Append(MapStep{count});
}

NodeId StepBuilder::ReadIn(int step, const View& view) {
  std::vector<MapStep::Node>& nodes = Map(step).nodes;
  const View source = view.Collapsed();
  const size_t index =
      std::find_if(nodes.begin(), nodes.end(), [&](const auto& node) { return node.source == source; }) -
      nodes.begin();
  if (index == nodes.size()) nodes.push_back({source});
  return {step, static_cast<int>(index)};
}

NodeId StepBuilder::Read(const View& view) {
  return ReadIn(OpenMap(ready_[view.buffer], view.count()), view);
}

void StepBuilder::Store(NodeId node, const View& to) {
  Node(node).stores.push_back(to.Collapsed());
  MarkWritten(to, node.step);
}

int StepBuilder::Append(Step step) {
  schedule_.steps.push_back(std::move(step));
  return schedule_.steps.size() - 1;
}

void StepBuilder::MarkWritten(const View& view, int step) {
  ready_[view.buffer] = std::max(ready_[view.buffer], step + 1);
}

Schedule StepBuilder::Finish(mil::Signature signature) && {
  schedule_.signature = std::move(signature);
  AssignMemory(schedule_);
  return std::move(schedule_);
}

}  // namespace ane::emulator
