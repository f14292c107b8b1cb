#include "mil/baked_values.h"

#include <algorithm>
#include <utility>

#include "mil/arguments.h"

namespace ane::mil {
namespace {

Shape StridesOf(const Shape& shape, int64_t row_stride) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) {
    strides[axis - 1] = axis + 1 == shape.size() ? row_stride : strides[axis] * shape[axis];
  }
  return strides;
}

// A row-major copy of a strided tensor.
std::vector<Half> Gathered(const Half* from, const Shape& shape, const Shape& strides) {
  constexpr int64_t kStrip = 32;  // For the cache's sake.
  const int64_t columns = shape.back(), rows = NumElements(shape) / columns;
  std::vector<int64_t> starts(rows);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t axis = std::ssize(shape) - 1, rest = row; axis-- > 0; rest /= shape[axis]) {
      starts[row] += rest % shape[axis] * strides[axis];
    }
  }
  std::vector<Half> to(rows * columns);
  const int64_t step = strides.back(), strip = step == 1 ? columns : kStrip;
  for (int64_t first = 0; first < columns; first += strip) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = first; column < std::min(first + strip, columns); ++column) {
        to[row * columns + column] = from[starts[row] + column * step];
      }
    }
  }
  return to;
}

// The tensors that an operation rearranges; none if it computes.
std::vector<ValueId> Rearranged(const Operation& operation) {
  const std::string& kind = operation.kind;
  if (kind == "concat") return operation.arguments.at("values");
  const bool moves = kind == "reshape" || kind == "transpose" || kind == "slice_by_size";
  return moves ? operation.arguments.at("x") : std::vector<ValueId>{};
}

}  // namespace

BakedValues::BakedValues(const Program& program, const std::map<size_t, BakedInput>& inputs)
    : program_(program) {
  const Signature signature = SignatureOf(program);
  for (const auto& [position, input] : inputs) sources_.emplace(signature.inputs.at(position).value, input);
  for (ValueId id = 0; id < std::ssize(program.operations); ++id) {
    const std::vector<ValueId> parts = Rearranged(program.operations[id]);
    if (parts.empty() || program.operations[id].type.shape.empty()) continue;
    if (std::ranges::count(program.outputs, id)) continue;  // Every output must be computed (C17).
    if (std::ranges::all_of(parts, [&](ValueId x) { return Has(x); }))
      sources_.emplace(id, sources_[parts[0]]);
  }
}

bool BakedValues::HasAllFilters() const {
  return std::ranges::all_of(program_.operations, [&](const Operation& operation) {
    return operation.kind != "conv" || Has(operation.arguments.at("weight").front());
  });
}

std::vector<Half> BakedValues::Dense(ValueId id) const {
  const Operation& operation = program_.operations[id];
  const Shape& shape = operation.type.shape;
  if (operation.is_input()) {
    return Gathered(sources_.at(id).values, shape, StridesOf(shape, sources_.at(id).row_stride));
  }
  const ArgumentReader in(program_, operation);
  if (operation.kind == "concat") {
    std::vector<Half> whole(NumElements(shape));
    const int64_t runs = NumElements({shape.begin(), shape.begin() + in.Axis("axis", shape.size())});
    size_t offset = 0;
    for (ValueId x : in.Values("values")) {
      const std::vector<Half> part = Dense(x);
      const size_t length = part.size() / runs;
      for (int64_t run = 0; run < runs; ++run) {
        std::copy_n(&part[run * length], length, &whole[run * (whole.size() / runs) + offset]);
      }
      offset += length;
    }
    return whole;
  }
  std::vector<Half> x = Dense(in.Value("x"));
  if (operation.kind == "reshape") return x;
  const Shape old_strides = StridesOf(in.TypeOf("x").shape, in.TypeOf("x").columns());
  Shape strides = old_strides;
  int64_t offset = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (operation.kind == "transpose") {
      strides[axis] = old_strides[in.Axes("perm", shape.size())[axis]];
    } else {
      offset += in.Ints("begin")[axis] * strides[axis];
    }
  }
  return Gathered(x.data() + offset, shape, strides);
}

std::vector<Half> BakedValues::Transposed(ValueId id) const {
  Shape shape = program_.operations[id].type.shape, strides = StridesOf(shape, shape.back());
  std::swap(shape.end()[-1], shape.end()[-2]);
  std::swap(strides.end()[-1], strides.end()[-2]);
  return Gathered(Dense(id).data(), shape, strides);
}

}  // namespace ane::mil
