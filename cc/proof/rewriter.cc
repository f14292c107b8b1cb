#include "proof/rewriter.h"

#include <algorithm>
#include <utility>

namespace ane::proof {

Form Rewriter::Rewrite(const mil::Program& program, const Rules& rules) {
  const mil::Signature signature = SignatureOf(program);
  Rewriter rewriter(signature);
  std::vector<ValueId> values(program.operations.size());
  size_t surface = 0;
  for (const mil::Port& port : signature.inputs) {
    values[port.value] =
        rules.input ? rules.input(rewriter, port, surface) : rewriter.Read(surface, port.type);
    ++surface;
  }
  for (size_t id = 0; id < values.size(); ++id) {
    mil::Operation operation = program.operations[id];
    if (operation.is_input()) continue;
    const bool is_replaced = rules.match && rules.match(program, program.operations[id]);
    for (auto& [name, arguments] : operation.arguments) {
      for (ValueId& argument : arguments) argument = values[argument];
    }
    values[id] = is_replaced ? rules.replacement(rewriter, operation)
                             : rewriter.Op(operation.kind, operation.arguments, operation.attributes);
  }
  for (const mil::Port& port : signature.outputs) {
    const ValueId value = values[port.value];
    rules.output ? rules.output(rewriter, port, value, surface) : rewriter.Write(value, surface);
    ++surface;
  }

  Form& form = rewriter.form_;
  rewriter.run_.code = mil::Code(rewriter.program());
  form.steps.push_back(std::move(rewriter.run_));
  form.steps.insert(form.steps.end(), rewriter.copies_.begin(), rewriter.copies_.end());
  return std::move(form);
}

mil::ValueId Rewriter::Read(size_t surface, const mil::Type& type) {
  const ValueId value = Input(PortName("in", run_.inputs.size()), type);
  run_.inputs.push_back(surface);
  return value;
}

void Rewriter::Write(ValueId value, size_t surface) {
  Output(PortName("out", run_.outputs.size()), value);
  run_.outputs.push_back(surface);
}

mil::ValueId Rewriter::Zeros(const Shape& shape) {
  if (const auto found = zeros_.find(shape); found != zeros_.end()) return found->second;
  const mil::Type type{mil::DType::kFp16, shape};
  const size_t surface = AddSurface(type);
  form_.steps.push_back(Form::Clear{surface});
  return zeros_[shape] = Read(surface, type);
}

mil::ValueId Rewriter::CopyOf(ValueId x) {
  const ValueId zero = Slice(Zeros({1, 1, 1, kRowMultiple}), {1, 1, 1, 1});
  const size_t rank = ShapeOf(x).size();
  return Apply("add", rank == 0 ? zero : Reshape(zero, Shape(rank, 1)), x);
}

}  // namespace ane::proof
