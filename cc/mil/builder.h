#pragma once

#include <set>
#include <string>

#include "mil/ir.h"

namespace ane::mil {

// Builds a well-typed program one operation at a time. A call that throws an Error changes nothing.
class Builder {
 public:
  ValueId Input(const std::string& name, Type type);
  // Each use gets a constant of its own, as in the programs that Apple's tools write.
  ValueId Constant(Literal literal);
  ValueId Op(std::string kind, Arguments arguments, Attributes attributes = {});
  // Names the operation that computes `value`, and makes it an output.
  void Output(const std::string& name, ValueId value);

  const Program& program() const { return program_; }

 private:
  void CheckValue(ValueId value) const;
  void CheckNewName(const std::string& name) const;
  ValueId Append(Operation operation);

  Program program_;
  std::set<std::string> names_;
};

}  // namespace ane::mil
