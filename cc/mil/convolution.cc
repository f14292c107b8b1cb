#include "mil/convolution.h"

#include <algorithm>

namespace ane::mil {
namespace {

Shape IntsOr(const ArgumentReader& in, const char* name, size_t count, int64_t least) {
  const Shape values = in.Has(name) ? in.Ints(name) : Shape(count, least);
  if (values.size() == count && std::ranges::min(values) >= least) return values;
  throw Error("`" + std::string(name) + "` needs " + std::to_string(count) + " numbers of at least " +
              std::to_string(least));
}

}  // namespace

Convolution::Convolution(const ArgumentReader& in) : groups(in.Has("groups") ? in.Int("groups") : 1) {
  const Shape &x = in.TypeOf("x").shape, &weight = in.TypeOf("weight").shape;
  if (x.size() != 4 || weight.size() != 4 || groups < 1 || weight[1] * groups != x[1] || weight[0] % groups) {
    throw Error("needs `x` [N, in, H, W] and `weight` [out, in / groups, height, width], not " + ToString(x) +
                " and " + ToString(weight));
  }
  batch = x[0], inputs = x[1], outputs = weight[0];
  const Shape strides = IntsOr(in, "strides", 2, 1), dilations = IntsOr(in, "dilations", 2, 1),
              pad = IntsOr(in, "pad", 4, 0);
  const std::string pad_type = in.Has("pad_type") ? in.String("pad_type") : "valid";
  if (pad_type != "custom" && (pad_type != "valid" || std::ranges::max(pad) > 0)) {
    throw Error("needs the `pad_type` \"custom\", or \"valid\" and no padding");
  }
  for (size_t i = 0; i < slides.size(); ++i) {
    const int64_t window = weight[2 + i], before = pad[2 * i], after = pad[2 * i + 1];
    const int64_t room = before + x[2 + i] + after - 1 - (window - 1) * dilations[i];
    if (room < 0) throw Error("the filters " + ToString(weight) + " reach beyond " + ToString(x));
    slides[i] = {window, strides[i], dilations[i], before, after, room / strides[i] + 1};
  }
}

}  // namespace ane::mil
