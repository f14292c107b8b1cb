// The ladder on programs that no plan describes, over an emulator that poses as an engine.
#include <cmath>
#include <future>

#include "check.h"
#include "mil/blob.h"
#include "mil/check.h"
#include "mil/printer.h"
#include "proof/ladder.h"
#include "recording.h"

namespace ane::test {
namespace {

using mil::Literal;
using mil::ValueId;
using Objection = std::function<bool(const std::string& mil)>;

std::unique_ptr<Device> NewEmulator(const std::string& chip) {
  return OpenEmulator(chip, std::make_shared<Blas>(EmulatorOptions(chip).openblas_path));
}

// It computes nonsense for the programs that it objects to.
class Engine final : public Device {
 public:
  explicit Engine(Objection objects) : objects_(std::move(objects)) {}

  std::string name() const override { return "ane"; }
  std::string chip() const override { return "m1"; }
  std::unique_ptr<Surface> NewSurface(size_t size_bytes) override {
    return emulator_->NewSurface(size_bytes);
  }
  std::unique_ptr<Executable> Load(const ProgramSource& source) override {
    std::string text = source.code.text();
    const size_t at = text.find("= mul(");
    if (at != std::string::npos && objects_(text)) text.replace(at, 6, "= add(");
    return emulator_->Load({source.name, text, source.weights});
  }

 private:
  const Objection objects_;
  const std::unique_ptr<Device> emulator_ = NewEmulator("m1");
};

struct Bench {
  explicit Bench(Objection objects)
      : ladder(std::make_unique<Engine>(std::move(objects)), {"", 0, {}},
               {true,
                {compiles, probes, fallbacks, [](auto&, auto&) {}},
                [this](size_t size_bytes) { return ladder.NewSurface(size_bytes); },
                NewEmulator}) {}

  std::atomic<int64_t> compiles = 0, probes = 0, fallbacks = 0;
  proof::Ladder ladder;
};

// It has a blob, a comparison, a concat with a batch, and outputs of awkward sizes.
struct Example {
  Example(const mil::Shape& shape, float gain) {
    mil::Builder b;
    mil::BlobWriter blobs;
    const std::vector<Half> gains(shape.back(), ToHalf(gain));
    const ValueId x = b.Input("x", {mil::DType::kFp16, shape}), y = b.Input("y", {mil::DType::kFp16, shape});
    const ValueId w =
        b.Constant(blobs.Add({mil::DType::kFp16, {shape.back()}},
                             {reinterpret_cast<const char*>(gains.data()), gains.size() * sizeof(Half)}));
    const ValueId larger = b.Op("greater", {{"x", {x}}, {"y", {y}}});
    const ValueId scaled = b.Op("mul", {{"x", {x}}, {"y", {w}}});
    const ValueId chosen = b.Op("select", {{"cond", {larger}}, {"a", {scaled}}, {"b", {y}}});
    const ValueId both = b.Op("concat", {{"values", {chosen, x}}, {"axis", {b.Constant(Literal::Int(1))}}});
    b.Output("both", both);
    b.Output("most", b.Op("reduce_max", {{"x", {both}},
                                         {"axes", {b.Constant(Literal::Ints({-1}))}},
                                         {"keep_dims", {b.Constant(Literal::Bool(true))}}}));
    source = {"example", mil::Print(b.program()), blobs.file()};
    signature = SignatureOf(b.program());
  }

  // The outputs' bytes, without their padding.
  std::string Run(Executable& program, Device& device) const {
    std::vector<std::unique_ptr<Surface>> owners;
    const auto fill = [&](const std::vector<mil::Port>& ports) {
      std::vector<Surface*> surfaces;
      for (const mil::Port& port : ports) {
        const size_t size_bytes = proof::SurfaceBytes(port.type);
        surfaces.push_back(owners.emplace_back(device.NewSurface(size_bytes)).get());
        const SurfaceLock lock(*surfaces.back(), Surface::Access::kWrite);
        proof::FillRandom({lock.data<Half>(), size_bytes / sizeof(Half)}, 100 + owners.size(), 0, 1);
      }
      return surfaces;
    };
    const std::vector<Surface*> inputs = fill(signature.inputs), outputs = fill(signature.outputs);
    program.Evaluate(inputs, outputs);
    std::string bytes;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const mil::Type& type = signature.outputs[i].type;
      const SurfaceLock lock(*outputs[i], Surface::Access::kRead);
      for (size_t row = 0; row < type.rows(); ++row) {
        bytes.append(lock.data<char>() + row * proof::StrideBytes(type), type.columns() * sizeof(Half));
      }
    }
    return bytes;
  }

  std::string Expected() const {
    const std::unique_ptr<Device> emulator = NewEmulator("m1");
    return Run(*emulator->Load(source), *emulator);
  }

  ProgramSource source;
  mil::Signature signature;
};

Objection Unless(const char* mark) {
  return [mark](const std::string& mil) { return mil.find(mark) == std::string::npos; };
}

TEST(ProofFormsGiveTheSameBits) {
  for (const char* mark : {"packed_in", "program(1.0)", "out000001"}) {
    Bench bench(Unless(mark));
    for (const mil::Shape& shape : {mil::Shape{1, 2, 3, 64}, {3, 2, 5, 37}, {2, 1, 3, 2, 1}, {3, 33}}) {
      const Example example(shape, 3);
      CHECK(example.Run(*bench.ladder.Load(example.source), bench.ladder) == example.Expected(),
            mark + mil::ToString(shape));
    }
    CHECK(bench.fallbacks == 0, mark);
  }
}

TEST(ProofPacksMoreThanTheNarrowestChannelsHold) {
  const Example example({1, 3, 91, 4001}, 3);
  const proof::Form form = proof::Packed(example.source.code.program(), ChipNamed("m1"));
  const std::unique_ptr<Device> device = NewEmulator("m1");
  std::vector<std::unique_ptr<Executable>> programs;
  for (const auto& step : form.steps) {
    const auto* run = std::get_if<proof::Form::Run>(&step);
    if (!run) continue;
    mil::Check(run->program, ChipNamed("m1"));
    CHECK(SignatureOf(run->program).outputs[0].type.columns() > 32, "");
    programs.push_back(device->Load({"packed", mil::Code(run->program), example.source.weights}));
  }
  const auto packed =
      Assemble(form, std::move(programs), [&](size_t size_bytes) { return device->NewSurface(size_bytes); });
  CHECK(example.Run(*packed, *device) == example.Expected(), "");
}

TEST(ProofIgnoresTheValuesInBlobs) {
  Bench bench(Unless("packed_in"));
  // With these weights every form overflows alike, so probes of them would clear the wrong one.
  bench.ladder.Load(Example({1, 2, 3, 64}, INFINITY).source);
  const int64_t probes = bench.probes;
  const Example example({1, 2, 3, 64}, 3);
  CHECK(example.Run(*bench.ladder.Load(example.source), bench.ladder) == example.Expected(), "");
  CHECK(probes > 0 && bench.probes == probes, std::to_string(bench.probes));
}

TEST(ProofKeepsABrokenRuleFromTheDevice) {
  bool seen = false;
  Bench bench(
      [&](const std::string& mil) { return (seen |= mil.find("concat") != std::string::npos), false; });
  const Example example({1, 1, 1, 16385}, 3);
  CHECK(example.Run(*bench.ladder.Load(example.source), bench.ladder) == example.Expected(), "");
  CHECK(!seen && bench.fallbacks == 1, "");
}

TEST(ProofLoaderUnloadsProgramsWithWeightsLast) {
  const std::unique_ptr<Device> device = NewEmulator("m1");
  std::atomic<int64_t> compiles = 0, unused = 0;
  const proof::Settings settings;
  const proof::Reporter reporter{compiles, unused, unused, [](auto&, auto&) {}};
  proof::Loader loader(*device, settings, reporter);
  const Example example({1, 2, 3, 64}, 3);
  const std::unique_ptr<Executable> oldest = loader.Load(example.source);

  mil::Builder b;
  const ValueId x = b.Input("x", {mil::DType::kFp16, {1, 1, 1, 32}});
  b.Output("square", b.Op("mul", {{"x", {x}}, {"y", {x}}}));
  std::vector<std::unique_ptr<Executable>> others;
  while (others.size() < 2 * proof::Loader::kMaxLoaded) {
    others.push_back(loader.Load({"square", mil::Code(b.program()), ""}));
  }
  const int64_t before = compiles;
  CHECK(example.Run(*oldest, *device) == example.Expected() && compiles == before, "");
}

TEST(ThreadsShareALadder) {
  Bench bench(Unless("out000001"));
  const Example example({3, 2, 5, 37}, 3);
  const std::unique_ptr<Executable> shared = bench.ladder.Load(example.source);
  std::vector<std::future<bool>> calls;
  for (int i = 1; i <= 8; ++i) {
    calls.push_back(std::async(std::launch::async, [&, i] {
      const Example own({1, 2, i, 5}, 3);
      return own.Run(*bench.ladder.Load(own.source), bench.ladder) == own.Expected() &&
             example.Run(*shared, bench.ladder) == example.Expected();
    }));
  }
  for (auto& call : calls) CHECK(call.get(), "");
}

}  // namespace
}  // namespace ane::test
