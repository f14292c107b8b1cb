// The probes' tolerances, on engines that are right or wrong by a little.
#include "proof/probe.h"

#include <cmath>

#include "check.h"
#include "mil/builder.h"
#include "recording.h"

namespace ane::test {
namespace {

constexpr int64_t kSide = 256;

// Changes the output of one evaluation. They count from zero.
using Flaw = std::function<void(std::span<float> output, int evaluation)>;

class FlawedProgram final : public Executable {
 public:
  FlawedProgram(std::unique_ptr<Executable> inner, Flaw flaw)
      : inner_(std::move(inner)), flaw_(std::move(flaw)) {}

  void Evaluate(std::span<Surface* const> inputs, std::span<Surface* const> outputs) override {
    inner_->Evaluate(inputs, outputs);
    const SurfaceLock lock(*outputs[0], Surface::Access::kWrite);
    std::vector<float> values(kSide * kSide);
    HalfToFloat(lock.data<Half>(), values.data(), values.size());
    flaw_(values, evaluations_++);
    std::ranges::transform(values, lock.data<Half>(), [](float value) { return ToHalf(value); });
  }

 private:
  const std::unique_ptr<Executable> inner_;
  const Flaw flaw_;
  int evaluations_ = 0;
};

// Probes (gain * x) @ (gain * y) * 256.
proof::Prover::Finding ProbeProduct(Arithmetic arithmetic, Flaw flaw, double gain = 1) {
  mil::Builder b;
  const auto times = [&](mil::ValueId x, double factor) {
    return b.Op("mul", {{"x", {x}}, {"y", {b.Constant(mil::Literal::Fp16(factor))}}});
  };
  const mil::Type type{mil::DType::kFp16, {1, 1, kSide, kSide}};
  const mil::ValueId x = b.Input("x", type), y = b.Input("y", type);
  b.Output("z", times(b.Op("matmul", {{"x", {times(x, gain)}}, {"y", {times(y, gain)}}}), 256));
  const ProgramSource source{"a product", mil::Code(b.program()), ""};
  const mil::Signature signature = SignatureOf(source.code.program());

  const auto blas = std::make_shared<Blas>(EmulatorOptions("m4").openblas_path);
  const auto reference = OpenEmulator("m5", blas), engine = OpenEmulator("m4", blas, arithmetic);
  std::atomic<int64_t> count = 0;
  const proof::Reporter reporter{count, count, count, [](auto&, auto&) {}};
  FlawedProgram candidate(engine->Load(source), std::move(flaw));
  return proof::Prover(signature, *reference, source, nullptr, reporter).Test(candidate, *engine);
}

Flaw Scaling(float factor, std::function<bool(int)> strikes = [](int) { return true; }) {
  return [=](std::span<float> output, int evaluation) {
    for (float& value : output) value *= strikes(evaluation) ? factor : 1;
  };
}

TEST(ProbesPassATrueEngine) {
  const std::pair<const char*, proof::Prover::Finding> findings[] = {
      {"in float32", ProbeProduct(Arithmetic::kFast, Scaling(1))},
      {"four ulp off", ProbeProduct(Arithmetic::kExact, Scaling(1.004f))},
      {"dropping small products", ProbeProduct(Arithmetic::kExact, Scaling(1), 1.0 / 8)},
      {"with one near miss", ProbeProduct(Arithmetic::kFast, Scaling(1.03f, [](int n) { return n == 0; }))},
  };
  for (const auto& [name, finding] : findings)
    CHECK(!finding.disagreement && finding.is_conclusive, name + (": " + finding.disagreement.value_or("")));
}

TEST(ProbesFailAWrongEngine) {
  const std::pair<const char*, Flaw> flaws[] = {
      {"two percent off", Scaling(1.02f)},
      {"right only at first", Scaling(2, [](int n) { return n > 0; })},
      {"right only for positive values", Scaling(2, [](int n) { return n < 2; })},
      {"right every other time", Scaling(2, [](int n) { return n % 2 == 0; })},
      {"zeros, once", Scaling(0, [](int n) { return n == 1; })},
      {"NaN, once", Scaling(NAN, [](int n) { return n == 0; })},
      {"a corner lost", [](std::span<float> output, int) { std::ranges::fill(output.last(4), 0); }},
  };
  for (const auto& [name, flaw] : flaws) CHECK(ProbeProduct(Arithmetic::kFast, flaw).disagreement, name);
}

TEST(ProbesOfNothingCertifyNothing) {
  const proof::Prover::Finding finding = ProbeProduct(Arithmetic::kFast, Scaling(0), 0x1p-14);
  CHECK(!finding.disagreement && !finding.is_conclusive, "");
}

}  // namespace
}  // namespace ane::test
