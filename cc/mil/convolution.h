// The geometry of MIL's `conv`.
#pragma once

#include <array>
#include <cstdint>

#include "mil/arguments.h"

namespace ane::mil {

struct Convolution {
  // Along the height or the width.
  struct Slide {
    int64_t window, stride, dilation, before, after, positions;
  };

  // Throws an Error unless the arguments fit `x` [N, in, H, W] and `weight` [out, in / groups, height,
  // width].
  explicit Convolution(const ArgumentReader& in);

  int64_t taps() const { return slides[0].window * slides[1].window; }

  int64_t batch, inputs, outputs, groups;
  std::array<Slide, 2> slides;
};

}  // namespace ane::mil
