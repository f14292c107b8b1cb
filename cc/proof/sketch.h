#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "mil/builder.h"

namespace ane::proof {

// Names of one length sort as their numbers do (C8).
std::string PortName(const char* prefix, size_t number);

// A builder with a short word for each common operation. Those that would change nothing add nothing.
class Sketch : public mil::Builder {
 public:
  using Shape = mil::Shape;
  using ValueId = mil::ValueId;

  Shape ShapeOf(ValueId x) const { return program().operations[x].type.shape; }

  ValueId Number(double value) { return Constant(mil::Literal::Fp16(value)); }
  ValueId Apply(const std::string& kind, ValueId x) { return Op(kind, {{"x", {x}}}); }
  ValueId Apply(const std::string& kind, ValueId x, ValueId y) { return Op(kind, {{"x", {x}}, {"y", {y}}}); }
  ValueId Plus(ValueId x, double term) { return Apply("add", x, Number(term)); }
  ValueId Times(ValueId x, double factor) { return Apply("mul", x, Number(factor)); }
  // 1 where the condition holds, and 0 elsewhere.
  ValueId Mask(ValueId condition);

  ValueId Reduce(const std::string& kind, ValueId x, int64_t axis);  // Keeps the axis.
  ValueId Matmul(ValueId x, ValueId y, bool transpose_x = false, bool transpose_y = false);

  ValueId Reshape(ValueId x, const Shape& shape);
  ValueId Transpose(ValueId x, const Shape& order);
  // From the start of every axis but the channels'.
  ValueId Slice(ValueId x, const Shape& size, int64_t channel = 0);
  // Along the channels, a few at a time (C9, C22).
  ValueId Join(const std::vector<ValueId>& parts);

 private:
  ValueId Ints(const Shape& numbers) { return Constant(mil::Literal::Ints(numbers)); }
  ValueId Flag(bool value) { return Constant(mil::Literal::Bool(value)); }
};

}  // namespace ane::proof
