#include "emulator/patches.h"

namespace ane::emulator {
namespace {

View WithZerosAround(StepBuilder& steps, const mil::Convolution& conv, const View& image) {
  mil::Shape shape = {conv.batch, conv.inputs};
  for (size_t i = 0; i < 2; ++i) {
    shape.push_back(conv.slides[i].before + image.axes[2 + i].size + conv.slides[i].after);
  }
  mil::CheckShape(shape);
  if (mil::NumElements(shape) == static_cast<int64_t>(image.count())) return image;
  const View whole = steps.Dense(shape), from = steps.Streamable(image);
  steps.Store(steps.Read(steps.Constant({ToHalf(0)}, {}).BroadcastTo(shape)), whole);
  View inside = whole;
  for (size_t i = 0; i < 2; ++i) {
    inside.offset += conv.slides[i].before * inside.axes[2 + i].stride;
    inside.axes[2 + i].size = image.axes[2 + i].size;
  }
  const int step = steps.OpenMap(std::max(steps.ReadyAt(whole), steps.ReadyAt(from)), from.count());
  steps.Store(steps.ReadIn(step, from), inside);
  return whole;
}

}  // namespace

View Patches(StepBuilder& steps, const mil::Convolution& conv, const View& image) {
  const auto& [down, across] = conv.slides;
  mil::CheckShape({conv.batch, conv.inputs, conv.taps(), down.positions, across.positions});
  View view = WithZerosAround(steps, conv, image);
  const size_t row = view.axes[2].stride, column = view.axes[3].stride;
  view.axes.resize(2);
  const auto add = [&](size_t size, size_t stride) { view.axes.push_back({size, stride}); };
  add(down.window, down.dilation * row);
  add(across.window, across.dilation * column);
  add(down.positions, down.stride * row);
  add(across.positions, across.stride * column);
  return view;
}

}  // namespace ane::emulator
