#include "mil/printer.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace ane::mil {
namespace {

// The values in maderix/ANE's programs, which are known to load.
constexpr std::string_view kBuildInfo =
    R"({{"coremlc-component-MIL", "3510.2.1"}, {"coremlc-version", "3505.4.1"}, )"
    R"({"coremltools-component-milinternal", ""}, {"coremltools-version", "9.0"}})";

constexpr std::string_view kReservedWords[] = {
    "any",  "bf16",         "BLOBFILE", "dict",  "false",  "fp64", "func",  "int16",  "int4",   "int64",
    "list", "pixel_buffer", "program",  "state", "tensor", "true", "tuple", "uint16", "uint32", "uint4",
};

// Exact, in the form Apple writes, and unlike printf's %a independent of the locale.
std::string HexFloat(double value) {
  const std::string sign = std::signbit(value) ? "-" : "";
  if (value == 0) return sign + "0x0p+0";
  int exponent;
  double fraction = 2 * std::frexp(std::abs(value), &exponent) - 1;
  std::string text = sign + (fraction > 0 ? "0x1." : "0x1");
  while (fraction > 0) {
    const int digit = static_cast<int>(fraction * 16);
    text += "0123456789abcdef"[digit];
    fraction = fraction * 16 - digit;
  }
  return text + (exponent > 0 ? "p+" : "p") + std::to_string(exponent - 1);
}

class Printer {
 public:
  Printer(const Program& program, Dialect dialect) : program_(program), old_(dialect == Dialect::k1_0) {}

  std::string Text() const {
    const std::vector<bool> live = LiveValues(program_);
    const std::string string = Spell(Type{DType::kString, {}});
    std::string inputs, body;
    for (size_t id = 0; id < live.size(); ++id) {
      const Operation& operation = program_.operations[id];
      if (operation.is_input()) {
        inputs += (inputs.empty() ? "" : ", ") + Spell(operation.type) + " " + operation.name;
      } else if (live[id]) {
        body += "        " + Spell(operation) + "\n";
      }
    }
    return std::string(old_ ? "program(1.0)" : "program(1.3)") + "\n[buildInfo = dict<" + string + ", " +
           string + ">(" + std::string(kBuildInfo) + ")]\n{\n    func main<" + (old_ ? "ios16" : "ios18") +
           ">(" + inputs + ") {\n" + body + "    } -> (" + Names(program_.outputs) + ");\n}\n";
  }

 private:
  std::string Spell(const Type& type) const {
    return old_ && type.shape.empty() ? "tensor<" + ToString(type) + ", []>" : ToString(type);
  }

  std::string Spell(const Operation& operation) const {
    std::string arguments, attributes = "name = " + Spell(Literal::String(operation.name));
    for (const auto& [name, values] : operation.arguments) {
      const bool tuple = values.size() != 1 || name == "values";
      arguments += (arguments.empty() ? "" : ", ") + name + " = ";
      arguments += tuple ? "(" + Names(values) + ")" : Names(values);
    }
    for (const auto& [name, literal] : operation.attributes)
      attributes += ", " + name + " = " + Spell(literal);
    return Spell(operation.type) + " " + operation.name + " = " + operation.kind + "(" + arguments + ")[" +
           attributes + "];";
  }

  std::string Spell(const Literal& literal) const {
    std::string text = Spell(literal.type) + "(";
    if (const auto* string = std::get_if<std::string>(&literal.data)) {
      text += '"';
      for (char c : *string) text += c == '"' || c == '\\' ? std::string{'\\', c} : std::string{c};
      text += '"';
    } else if (const auto* blob = std::get_if<BlobRef>(&literal.data)) {
      text += "BLOBFILE(path = " + Spell(Literal::String(blob->path)) +
              ", offset = " + Spell(Type{DType::kUInt64, {}}) + "(" + std::to_string(blob->offset) + "))";
    } else {
      AppendNumbers(literal.type.dtype, literal.type.shape, std::get<std::vector<double>>(literal.data),
                    text);
    }
    return text + ")";
  }

  static void AppendNumbers(DType dtype, std::span<const int64_t> shape, std::span<const double> values,
                            std::string& text) {
    if (!shape.empty()) {
      const size_t size = values.size() / shape[0];
      for (int64_t i = 0; i < shape[0]; ++i) {
        text += i ? ", " : "[";
        AppendNumbers(dtype, shape.subspan(1), values.subspan(i * size, size), text);
      }
      text += "]";
    } else if (dtype == DType::kBool) {
      text += values[0] ? "true" : "false";
    } else if (dtype == DType::kFp16 || dtype == DType::kFp32) {
      text += HexFloat(values[0]);
    } else {
      text += std::to_string(static_cast<int64_t>(values[0]));
    }
  }

  std::string Names(const std::vector<ValueId>& values) const {
    std::string text;
    for (ValueId value : values) text += (text.empty() ? "" : ", ") + program_.operations[value].name;
    return text;
  }

  const Program& program_;
  const bool old_;
};

}  // namespace

std::string Print(const Program& program, Dialect dialect) {
  if (program.outputs.empty()) throw Error("a program needs at least one output");
  return Printer(program, dialect).Text();
}

bool IsIdentifier(std::string_view name) {
  const auto letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; };
  return !name.empty() && letter(name[0]) &&
         std::all_of(name.begin(), name.end(), [&](char c) { return letter(c) || (c >= '0' && c <= '9'); }) &&
         !DTypeNamed(name) && std::count(std::begin(kReservedWords), std::end(kReservedWords), name) == 0;
}

}  // namespace ane::mil
