#include "engine.h"

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "control.h"
#include "device/chips.h"
#include "emulator/emulator.h"
#include "mil/parser.h"

struct EngineProgram {
  std::vector<ane::mil::Port> ports[2];
  std::unique_ptr<ane::Executable> executable;
};

namespace {

using Access = ane::Surface::Access;

// It has a BLAS of its own, so that Accelerate's count is the host's alone.
ane::Device& Emulator() {
  static ane::Device* device = ane::OpenEmulator(ane::ChipOfBrand(standin_setting("brand")).name,
                                                 std::make_shared<ane::Blas>(standin_setting("openblas")))
                                   .release();
  return *device;
}

std::unique_ptr<ane::Executable> Load(EngineSource source) {
  return Emulator().Load({"main", {source.mil, source.mil_size}, {source.weights, source.weights_size}});
}

template <class Body>
const char* Failure(Body body) {
  thread_local std::string reason;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return (reason = error.what()).c_str();
  }
}

}  // namespace

const char* engine_compile(EngineSource source) {
  return Failure([&] {
    try {
      Load(source);
    } catch (const ane::DeviceError& error) {
      if (error.step != ane::DeviceError::Step::kLoad) throw;  // A full engine does not stop the compiler.
    }
  });
}

const char* engine_load(EngineSource source, EngineProgram** program) {
  return Failure([&] {
    const auto signature = ane::mil::SignatureOf(ane::mil::Parse({source.mil, source.mil_size}));
    *program = new EngineProgram{{signature.inputs, signature.outputs}, Load(source)};
  });
}

void engine_unload(EngineProgram* program) { delete program; }

size_t engine_port_count(const EngineProgram* program, EngineSide side) {
  return program->ports[side].size();
}

EnginePort engine_port(const EngineProgram* program, EngineSide side, size_t index) {
  const auto& [name, type, value] = program->ports[side][index];
  ane::mil::Shape shape = type.shape;
  if (shape.size() < 5) {
    shape.insert(shape.begin(), 4 - shape.size(), 1);
    shape.insert(shape.begin() + 1, 1);
  }
  const long row_bytes = (shape[4] * ane::mil::SizeBytes(type.dtype) + 63) / 64 * 64;
  return {name.c_str(), shape[0], shape[1],  shape[2],
          shape[3],     shape[4], row_bytes, row_bytes * static_cast<long>(type.rows())};
}

const char* engine_evaluate(EngineProgram* program, void* const* inputs, void* const* outputs) {
  return Failure([&] {
    std::vector<std::unique_ptr<ane::Surface>> owners;
    std::vector<ane::Surface*> surfaces[2];
    for (EngineSide side : {kEngineInputs, kEngineOutputs}) {
      for (size_t i = 0; i < program->ports[side].size(); ++i) {
        const size_t size = engine_port(program, side, i).size_bytes;
        surfaces[side].push_back(owners.emplace_back(Emulator().NewSurface(size)).get());
        const ane::SurfaceLock lock(*owners.back(), Access::kWrite);
        std::memcpy(lock.data<void>(), (side == kEngineInputs ? inputs : outputs)[i], size);
      }
    }
    program->executable->Evaluate(surfaces[kEngineInputs], surfaces[kEngineOutputs]);
    for (size_t i = 0; i < surfaces[kEngineOutputs].size(); ++i) {
      const ane::SurfaceLock lock(*surfaces[kEngineOutputs][i], Access::kRead);
      std::memcpy(outputs[i], lock.data<void>(), engine_port(program, kEngineOutputs, i).size_bytes);
    }
  });
}
