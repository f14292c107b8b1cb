#include "mil/arguments.h"

#include <algorithm>
#include <set>

namespace ane::mil {
namespace {

size_t Normalized(int64_t axis, size_t rank, std::string_view name) {
  const int64_t count = rank;
  Require(axis >= -count && axis < count,
          Ticked(name) + " holds " + std::to_string(axis) + ", but the rank is " + std::to_string(rank));
  return axis < 0 ? axis + count : axis;
}

}  // namespace

std::string Ticked(std::string_view name) { return "`" + std::string(name) + "`"; }

void Require(bool condition, const std::string& message) {
  if (!condition) throw Error(message);
}

const std::vector<ValueId>& ArgumentReader::Values(std::string_view name) const {
  const auto found = operation_.arguments.find(name);
  Require(found != operation_.arguments.end(), "the argument " + Ticked(name) + " is missing");
  return found->second;
}

ValueId ArgumentReader::Value(std::string_view name) const {
  const std::vector<ValueId>& values = Values(name);
  Require(values.size() == 1, Ticked(name) + " must be one value");
  return values[0];
}

const Literal& ArgumentReader::Attribute(std::string_view name) const {
  const auto found = operation_.attributes.find(name);
  Require(found != operation_.attributes.end(), "the attribute " + Ticked(name) + " is missing");
  return found->second;
}

const Literal& ArgumentReader::Constant(std::string_view name, DType dtype, size_t rank) const {
  const Operation& source = program_.operations[Value(name)];
  if (source.kind == "const") {
    const Literal& literal = ArgumentReader(program_, source).Attribute("val");
    const bool inline_data = !std::holds_alternative<BlobRef>(literal.data);
    if (inline_data && literal.type.dtype == dtype && literal.type.shape.size() == rank) return literal;
  }
  throw Error(Ticked(name) + " must be a constant " + std::string(NameOf(dtype)) +
              (rank ? " vector" : " scalar"));
}

bool ArgumentReader::Flag(std::string_view name) const {
  return Has(name) && std::get<std::vector<double>>(Constant(name, DType::kBool, 0).data)[0] != 0;
}

int64_t ArgumentReader::Int(std::string_view name) const {
  return static_cast<int64_t>(std::get<std::vector<double>>(Constant(name, DType::kInt32, 0).data)[0]);
}

std::vector<int64_t> ArgumentReader::Ints(std::string_view name) const {
  const auto& values = std::get<std::vector<double>>(Constant(name, DType::kInt32, 1).data);
  return {values.begin(), values.end()};
}

double ArgumentReader::Float(std::string_view name) const {
  return std::get<std::vector<double>>(Constant(name, DType::kFp16, 0).data)[0];
}

const std::string& ArgumentReader::String(std::string_view name) const {
  return std::get<std::string>(Constant(name, DType::kString, 0).data);
}

size_t ArgumentReader::Axis(std::string_view name, size_t rank) const {
  return Normalized(Int(name), rank, name);
}

std::vector<size_t> ArgumentReader::Axes(std::string_view name, size_t rank) const {
  std::vector<size_t> axes;
  for (int64_t axis : Ints(name)) axes.push_back(Normalized(axis, rank, name));
  Require(std::set(axes.begin(), axes.end()).size() == axes.size(), Ticked(name) + " repeats an axis");
  return axes;
}

}  // namespace ane::mil
