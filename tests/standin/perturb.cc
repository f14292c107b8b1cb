#include "perturb.h"

#include <random>
#include <set>
#include <string>

#include "mil/builder.h"

namespace {

using namespace ane::mil;

class Rewriter : public Builder {
 public:
  ValueId Activation(const std::string& kind, ValueId x) {
    const ValueId half = Op("tanh", {{"x", {Binary("mul", x, Scalar(0.5))}}});
    if (kind == "tanh") {
      return Binary("real_div", Binary("add", half, half),
                    Binary("add", Binary("mul", half, half), Scalar(1)));
    }
    const ValueId sigmoid = Binary("add", Binary("mul", half, Scalar(0.5)), Scalar(0.5));
    return kind == "silu" ? Binary("mul", x, sigmoid) : sigmoid;
  }

  // A factor of 1 + 2^-10 moves a value by 1 ulp at the bottom of its binade, and by 2 at the top.
  ValueId Noisy(ValueId x, const Type& type) {
    Shape shape(type.shape.size(), 1);
    if (!shape.empty()) shape.back() = type.columns();
    std::vector<double> factors(type.columns());
    for (double& factor : factors) factor = 1 + (static_cast<int>(random_() % 3) - 1) * 0x1p-10;
    return Binary("mul", x, Constant(Literal::Numbers({DType::kFp16, shape}, factors)));
  }

 private:
  ValueId Scalar(double value) { return Constant(Literal::Fp16(value)); }
  ValueId Binary(const char* kind, ValueId x, ValueId y) { return Op(kind, {{"x", {x}}, {"y", {y}}}); }

  std::minstd_rand random_;
};

}  // namespace

std::string WithoutRelu(std::string mil) {
  const std::string relu = "= relu(";
  for (size_t at = 0; (at = mil.find(relu, at)) != mil.npos;)
    mil.replace(at, relu.size(), "= maximum(y = fp16(0), ");
  return mil;
}

Program Perturb(const Program& program, bool noise, bool other_knots) {
  const std::set<std::string> tabulated{"sigmoid", "silu", "tanh"};
  const std::set<std::string> inexact{"conv",        "exp",        "inverse", "log",     "matmul",
                                      "pow",         "real_div",   "rsqrt",   "sigmoid", "silu",
                                      "reduce_mean", "reduce_sum", "softmax", "sqrt",    "tanh"};
  Rewriter rewriter;
  std::vector<ValueId> values;
  for (Operation operation : program.operations) {
    for (auto& [name, tuple] : operation.arguments) {
      for (ValueId& argument : tuple) argument = values[argument];
    }
    ValueId value;
    if (operation.is_input()) {
      value = rewriter.Input(operation.name, operation.type);
    } else if (operation.kind == "const") {
      value = rewriter.Constant(operation.attributes.at("val"));
    } else if (other_knots && tabulated.contains(operation.kind)) {
      value = rewriter.Activation(operation.kind, operation.arguments.at("x")[0]);
    } else {
      value = rewriter.Op(operation.kind, operation.arguments, operation.attributes);
    }
    values.push_back(noise && inexact.contains(operation.kind) ? rewriter.Noisy(value, operation.type)
                                                               : value);
  }
  for (ValueId output : program.outputs) rewriter.Output(program.operations[output].name, values[output]);
  return rewriter.program();
}
