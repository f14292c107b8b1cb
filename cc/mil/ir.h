// A MIL program as typed operations in single-assignment form.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace ane::mil {

// Malformed text, an ill-typed operation or a damaged blob file.
class Error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

enum class DType { kFp16, kFp32, kInt8, kUInt8, kInt32, kUInt64, kBool, kString };

std::string_view NameOf(DType dtype);
std::optional<DType> DTypeNamed(std::string_view name);
size_t SizeBytes(DType dtype);

using Shape = std::vector<int64_t>;

inline constexpr size_t kMaxRank = 5;  // C2.
inline constexpr int64_t kMaxElements = int64_t{1} << 32;

// Throws unless every axis is positive and the rank and the size are within the limits above.
void CheckShape(const Shape& shape);
int64_t NumElements(const Shape& shape);
std::string ToString(const Shape& shape);

struct Type {
  DType dtype = DType::kFp16;
  Shape shape;  // Empty for a scalar.

  bool operator==(const Type&) const = default;
  // The tensor seen as a matrix whose rows are the runs of its last axis.
  size_t columns() const { return shape.empty() ? 1 : shape.back(); }
  size_t rows() const { return NumElements(shape) / columns(); }
};

// As the 1.3 dialect spells it.
std::string ToString(const Type& type);

// Values kept in a blob file. `offset` addresses the blob's record.
struct BlobRef {
  std::string path;
  uint64_t offset = 0;
};

struct Literal {
  Type type;
  // Numbers and booleans are row-major, and exactly representable in `type`.
  std::variant<std::vector<double>, std::string, BlobRef> data;

  static Literal Bool(bool value);
  static Literal Int(int64_t value);
  static Literal Ints(const std::vector<int64_t>& values);
  static Literal Fp16(double value);
  static Literal String(std::string value);
  // Rounds floating-point values to `type`. Throws if one does not fit, or if their number is wrong.
  static Literal Numbers(Type type, std::vector<double> values);
};

// Every operation has one result, so an index into Program::operations names both.
using ValueId = int;

// Each argument is one value, except for tuples such as `concat`'s `values`.
using Arguments = std::map<std::string, std::vector<ValueId>, std::less<>>;
using Attributes = std::map<std::string, Literal, std::less<>>;

struct Operation {
  std::string kind;  // MIL's name, such as "matmul" or "const". Empty for an input of the program.
  std::string name;  // The result's identifier.
  Type type;
  Arguments arguments;
  Attributes attributes;  // All but `name`. A constant's value is `val`.
  int line = 0;           // Where it was parsed; 0 if it was built.

  bool is_input() const { return kind.empty(); }
};

struct Program {
  std::vector<Operation> operations;  // Each after its arguments.
  std::vector<ValueId> outputs;
};

// Marks the inputs, and the operations that an output depends on.
std::vector<bool> LiveValues(const Program& program);

struct Port {
  std::string name;
  Type type;
  ValueId value;
};

// Inputs and outputs in the order in which surfaces bind to them: sorted by name (C8).
struct Signature {
  std::vector<Port> inputs, outputs;
};

Signature SignatureOf(const Program& program);

}  // namespace ane::mil
