#include "mil/builder.h"

#include <algorithm>

#include "mil/printer.h"
#include "mil/types.h"

namespace ane::mil {

ValueId Builder::Input(const std::string& name, Type type) {
  CheckNewName(name);
  CheckShape(type.shape);
  return Append({"", name, std::move(type), {}, {}});
}

ValueId Builder::Constant(Literal literal) { return Op("const", {}, {{"val", std::move(literal)}}); }

ValueId Builder::Op(std::string kind, Arguments arguments, Attributes attributes) {
  for (const auto& [name, values] : arguments) {
    for (ValueId value : values) CheckValue(value);
  }
  Operation operation{std::move(kind), "", {}, std::move(arguments), std::move(attributes)};
  operation.type = InferType(program_, operation);
  operation.name = operation.kind + "_" + std::to_string(program_.operations.size());
  while (names_.contains(operation.name)) operation.name += "_";
  return Append(std::move(operation));
}

void Builder::Output(const std::string& name, ValueId value) {
  CheckValue(value);
  CheckNewName(name);
  Operation& operation = program_.operations[value];
  if (operation.is_input()) throw Error("the input `" + operation.name + "` cannot be an output (C17)");
  if (std::count(program_.outputs.begin(), program_.outputs.end(), value)) {
    throw Error("`" + operation.name + "` is already an output");
  }
  names_.erase(operation.name);
  names_.insert(name);
  operation.name = name;
  program_.outputs.push_back(value);
}

void Builder::CheckValue(ValueId value) const {
  if (value < 0 || static_cast<size_t>(value) >= program_.operations.size()) {
    throw Error("value " + std::to_string(value) + " is not in this program");
  }
}

void Builder::CheckNewName(const std::string& name) const {
  if (!IsIdentifier(name)) throw Error("`" + name + "` is not a MIL identifier");
  if (names_.contains(name)) throw Error("the name `" + name + "` is taken");
}

ValueId Builder::Append(Operation operation) {
  names_.insert(operation.name);
  program_.operations.push_back(std::move(operation));
  return program_.operations.size() - 1;
}

}  // namespace ane::mil
