#include "mil/ir.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/half.h"

namespace ane::mil {
namespace {

struct DTypeInfo {
  std::string_view name;
  size_t size_bytes;
  double lowest, highest;
};

// In the order of DType. Integers are held as doubles, which bounds uint64.
constexpr DTypeInfo kDTypes[] = {
    {"fp16", 2, -kHalfMax, kHalfMax},
    {"fp32", 4, std::numeric_limits<float>::lowest(), std::numeric_limits<float>::max()},
    {"int8", 1, -128, 127},
    {"uint8", 1, 0, 255},
    {"int32", 4, -0x1p31, 0x1p31 - 1},
    {"uint64", 8, 0, 0x1p53},
    {"bool", 1, 0, 1},
    {"string", 0, 1, 0},
};

const DTypeInfo& Info(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }

// Rounds in one step, since going through float32 would round twice.
double RoundToHalf(double value) {
  int exponent;
  std::frexp(value, &exponent);
  const double spacing = std::ldexp(1.0, std::max(exponent - 11, -24));
  return std::nearbyint(value / spacing) * spacing;
}

double Fit(double value, DType dtype) {
  const DTypeInfo& info = Info(dtype);
  const bool real = dtype == DType::kFp16 || dtype == DType::kFp32;
  const double rounded = dtype == DType::kFp16 && std::isfinite(value) ? RoundToHalf(value) : value;
  if (!(rounded >= info.lowest && rounded <= info.highest) || (!real && value != std::floor(value))) {
    throw Error("the constant " + std::to_string(value) + " is not a finite " + std::string(info.name) +
                " value");
  }
  return dtype == DType::kFp32 ? static_cast<float>(rounded) : rounded;
}

}  // namespace

std::string_view NameOf(DType dtype) { return Info(dtype).name; }
size_t SizeBytes(DType dtype) { return Info(dtype).size_bytes; }

std::optional<DType> DTypeNamed(std::string_view name) {
  for (size_t i = 0; i < std::size(kDTypes); ++i) {
    if (kDTypes[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

void CheckShape(const Shape& shape) {
  if (shape.size() > kMaxRank) {
    throw Error("rank " + std::to_string(shape.size()) + " is above the limit of " +
                std::to_string(kMaxRank));
  }
  int64_t elements = 1;
  for (int64_t size : shape) {
    if (size < 1) throw Error("the shape " + ToString(shape) + " has an axis that is not positive");
    if (size > kMaxElements / elements)
      throw Error("the shape " + ToString(shape) + " has over 2^32 elements");
    elements *= size;
  }
}

int64_t NumElements(const Shape& shape) {
  int64_t elements = 1;
  for (int64_t size : shape) elements *= size;
  return elements;
}

std::string ToString(const Shape& shape) {
  std::string text = "[";
  for (size_t i = 0; i < shape.size(); ++i) text += (i ? ", " : "") + std::to_string(shape[i]);
  return text + "]";
}

std::string ToString(const Type& type) {
  const std::string name(NameOf(type.dtype));
  return type.shape.empty() ? name : "tensor<" + name + ", " + ToString(type.shape) + ">";
}

Literal Literal::Bool(bool value) { return Numbers({DType::kBool, {}}, {value ? 1.0 : 0.0}); }
Literal Literal::Int(int64_t value) { return Numbers({DType::kInt32, {}}, {static_cast<double>(value)}); }
Literal Literal::Fp16(double value) { return Numbers({DType::kFp16, {}}, {value}); }
Literal Literal::String(std::string value) { return {{DType::kString, {}}, std::move(value)}; }

Literal Literal::Ints(const std::vector<int64_t>& values) {
  return Numbers({DType::kInt32, {static_cast<int64_t>(values.size())}}, {values.begin(), values.end()});
}

Literal Literal::Numbers(Type type, std::vector<double> values) {
  CheckShape(type.shape);
  if (static_cast<int64_t>(values.size()) != NumElements(type.shape)) {
    throw Error(ToString(type) + " cannot hold " + std::to_string(values.size()) + " values");
  }
  for (double& value : values) value = Fit(value, type.dtype);
  return {std::move(type), std::move(values)};
}

std::vector<bool> LiveValues(const Program& program) {
  std::vector<bool> live(program.operations.size());
  for (ValueId output : program.outputs) live[output] = true;
  for (size_t i = live.size(); i-- > 0;) {
    if (program.operations[i].is_input()) live[i] = true;
    if (!live[i]) continue;
    for (const auto& [name, values] : program.operations[i].arguments) {
      for (ValueId value : values) live[value] = true;
    }
  }
  return live;
}

Signature SignatureOf(const Program& program) {
  const auto port = [&](ValueId id) {
    return Port{program.operations[id].name, program.operations[id].type, id};
  };
  Signature signature;
  for (size_t id = 0; id < program.operations.size(); ++id) {
    if (program.operations[id].is_input()) signature.inputs.push_back(port(id));
  }
  for (ValueId id : program.outputs) signature.outputs.push_back(port(id));
  for (std::vector<Port>* ports : {&signature.inputs, &signature.outputs}) {
    std::sort(ports->begin(), ports->end(), [](const Port& a, const Port& b) { return a.name < b.name; });
  }
  return signature;
}

}  // namespace ane::mil
