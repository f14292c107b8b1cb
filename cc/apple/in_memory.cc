#include "apple/in_memory.h"

#include <chrono>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "apple/framework.h"
#include "apple/request_cache.h"
#include "apple/slots.h"
#include "apple/staging.h"
#include "device/chips.h"
#include "mil/blob.h"
#include "mil/parser.h"

namespace ane::apple {
namespace {

using Step = DeviceError::Step;

constexpr unsigned kQos = 21;  // QOS_CLASS_DEFAULT.
// The engine may need a moment to take back the place of a program that was just unloaded.
constexpr std::chrono::milliseconds kLoadRetryDelay(100);
// `_ANERequest` refuses more inputs, or more outputs, and says why only in the system's log.
constexpr size_t kMaxPorts = 255;

Id Require(Id object, const char* what) {
  if (!object) throw std::runtime_error(std::string("Apple's framework refused to create ") + what);
  return object;
}

// What a device shares with its surfaces and programs.
struct Engine {
  Engine(const std::string& root, Machine machine)
      : machine(std::move(machine)),
        objc(root),
        surfaces(root),
        framework(objc.Run([&] { return Framework(objc, root); })) {}

  // Runs `body` inside ObjC::Run. Any failure becomes a DeviceError that names the program and the machine.
  template <class Body>
  auto Attempt(Step step, const char* verb, const std::string& subject, Body&& body) const {
    try {
      return objc.Run(body);
    } catch (const DeviceError&) {
      throw;
    } catch (const std::exception& error) {
      throw DeviceError(step, std::string("the Neural Engine could not ") + verb + " " + subject + " on " +
                                  machine.ToString() + ": " + error.what());
    }
  }

  // Calls a method whose last argument takes an NSError. The framework may fail without setting it.
  template <class Signature, class... Arguments>
  void Check(const Method<Signature>& method, Id model, Arguments... arguments) const {
    Id error = kNil;
    if (!method.On(model, kQos, arguments..., &error)) throw std::runtime_error(objc.DescribeError(error));
  }

  const Machine machine;
  const ObjC objc;
  const IOSurfaceApi surfaces;
  const Framework framework;
  RequestCache requests;
  // The framework promises nothing about threads. It is reported to compile while it evaluates, and the
  // engine runs one request at a time anyway.
  std::mutex load_mutex, evaluate_mutex;
};

class InMemorySurface final : public IOSurface {
 public:
  InMemorySurface(std::shared_ptr<Engine> engine, size_t size_bytes)
      : IOSurface(engine->objc, engine->surfaces, size_bytes),
        engine_(std::move(engine)),
        wrapper_(engine_->objc.Retain(Require(engine_->framework.wrap_surface.OnClass(ref()), "a surface"))) {
  }
  ~InMemorySurface() override { engine_->requests.Forget(static_cast<Surface*>(this)); }

  Id wrapper() const { return wrapper_.get(); }

 private:
  std::shared_ptr<Engine> engine_;
  ObjC::Ref wrapper_;
};

class InMemoryExecutable final : public Executable {
 public:
  InMemoryExecutable(std::shared_ptr<Engine> engine, std::string name)
      : engine_(std::move(engine)),
        objc_(engine_->objc),
        framework_(engine_->framework),
        name_(std::move(name)) {}

  // Apart from the constructor, so that the destructor unloads a program that fails its checks.
  void Load(const ProgramSource& source) {
    engine_->Attempt(Step::kCompile, "compile", name_, [&] { Describe(source); });
    engine_->Attempt(Step::kLoad, "load", name_, [&] {
      // The system keeps what it compiled, so the staged files go at once and a killed process leaves none.
      const StagingDirectory directory(objc_.TemporaryDirectory(), identifier_);
      std::lock_guard lock(engine_->load_mutex);
      if (!LoadFromSystemCache()) {
        engine_->Attempt(Step::kCompile, "compile", name_, [&] {
          directory.Write(source);
          engine_->Check(framework_.compile, model_.get(), options_.get());
        });
        if (auto failure = TryLoadTwice()) throw std::runtime_error(*failure);
      }
      slots_ = ReadSlots(objc_, framework_.attributes.On(model_.get()), signature_);
    });
  }

  ~InMemoryExecutable() override {
    engine_->requests.Forget(this);
    if (!loaded_) return;
    // Unloading deletes the staging directory, in which another process may be compiling the same program.
    std::optional<StagingDirectory> directory;
    CleanUp([&] { directory.emplace(objc_.TemporaryDirectory(), identifier_); });
    CleanUp([&] {
      std::lock_guard lock(engine_->load_mutex);
      engine_->Check(framework_.unload, model_.get());
    });
  }

  void Evaluate(std::span<Surface* const> inputs, std::span<Surface* const> outputs) override {
    engine_->Attempt(Step::kEvaluate, "evaluate", name_, [&] {
      if (inputs.size() != signature_.inputs.size() || outputs.size() != signature_.outputs.size()) {
        throw std::runtime_error("the number of surfaces is not that of its inputs and outputs");
      }
      RequestCache::Key key{this};
      key.insert(key.end(), inputs.begin(), inputs.end());
      key.insert(key.end(), outputs.begin(), outputs.end());
      const ObjC::Ref request =
          engine_->requests.Get(objc_, key, [&] { return NewRequest(inputs, outputs); });
      std::lock_guard lock(engine_->evaluate_mutex);
      engine_->Check(framework_.evaluate, model_.get(), options_.get(), request.get());
    });
  }

 private:
  void Describe(const ProgramSource& source) {
    signature_ = mil::SignatureOf(mil::Parse(source.mil));
    if (signature_.inputs.size() > kMaxPorts || signature_.outputs.size() > kMaxPorts) {
      throw std::runtime_error("it has more than " + std::to_string(kMaxPorts) + " inputs or outputs");
    }
    options_ = objc_.Retain(objc_.Dictionary({}));
    Id weights = objc_.Dictionary({});
    if (!source.weights.empty()) {
      Id file = objc_.Dictionary({{"offset", objc_.Number(0)}, {"data", objc_.Data(source.weights)}});
      weights = objc_.Dictionary({{mil::kBlobPath, file}});
    }
    Id descriptor =
        Require(framework_.new_descriptor.OnClass(objc_.Data(source.mil), weights, kNil), "a descriptor");
    model_ = objc_.Retain(Require(framework_.new_model.OnClass(descriptor), "a model"));
    identifier_ = objc_.Text(framework_.identifier.On(model_.get()));
  }

  // Spares a compile, of which some systems allow a process only so many (C11).
  bool LoadFromSystemCache() {
    if (!framework_.is_compiled.On(model_.get())) return false;
    if (TryLoadTwice()) framework_.purge.On(model_.get());  // The entry may be damaged or out of date.
    return loaded_;
  }

  // Returns the reason if both attempts fail.
  std::optional<std::string> TryLoadTwice() {
    for (bool last : {false, true}) {
      Id error = kNil;
      loaded_ = framework_.load.On(model_.get(), kQos, options_.get(), &error);
      if (loaded_) break;
      if (last) return objc_.DescribeError(error);
      std::this_thread::sleep_for(kLoadRetryDelay);
    }
    return std::nullopt;
  }

  // Returns the arrays of wrapped surfaces and of their indices.
  std::pair<Id, Id> Bind(const std::vector<Slot>& slots, std::span<Surface* const> surfaces) const {
    std::vector<Id> wrappers, indices;
    for (const Slot& slot : slots) {
      const auto* surface = dynamic_cast<const InMemorySurface*>(surfaces[slot.port]);
      if (!surface) throw std::runtime_error("the surface of " + slot.name + " belongs to another device");
      if (surface->size_bytes() < slot.size_bytes) {
        throw std::runtime_error(slot.name + " needs " + std::to_string(slot.size_bytes) +
                                 " bytes, but its surface has " + std::to_string(surface->size_bytes()));
      }
      indices.push_back(objc_.Number(wrappers.size()));
      wrappers.push_back(surface->wrapper());
    }
    return {objc_.Array(wrappers), objc_.Array(indices)};
  }

  Id NewRequest(std::span<Surface* const> inputs, std::span<Surface* const> outputs) const {
    const auto [sources, source_indices] = Bind(slots_.inputs, inputs);
    const auto [results, result_indices] = Bind(slots_.outputs, outputs);
    return Require(framework_.new_request.OnClass(sources, source_indices, results, result_indices, kNil,
                                                  kNil, objc_.Number(0)),
                   "a request");
  }

  template <class Body>
  void CleanUp(Body body) const noexcept {
    try {
      engine_->Attempt(Step::kLoad, "unload", name_, body);
    } catch (const std::exception& error) {
      Warn("warning", error.what());
    }
  }

  const std::shared_ptr<Engine> engine_;
  const ObjC& objc_;
  const Framework& framework_;
  const std::string name_;
  mil::Signature signature_;
  ObjC::Ref options_, model_;
  std::string identifier_;
  bool loaded_ = false;
  Slots slots_;
};

class InMemoryDevice final : public Device {
 public:
  explicit InMemoryDevice(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}

  std::string name() const override { return "ane"; }
  std::string chip() const override { return std::string(ChipOfBrand(engine_->machine.brand).name); }

  std::unique_ptr<Surface> NewSurface(size_t size_bytes) override {
    return engine_->Attempt(Step::kAllocate, "allocate", std::to_string(size_bytes) + " bytes",
                            [&] { return std::make_unique<InMemorySurface>(engine_, size_bytes); });
  }

  std::unique_ptr<Executable> Load(const ProgramSource& source) override {
    auto executable = std::make_unique<InMemoryExecutable>(engine_, source.name);
    executable->Load(source);
    return executable;
  }

 private:
  std::shared_ptr<Engine> engine_;
};

}  // namespace

std::unique_ptr<Device> OpenInMemory(const std::string& root, const Machine& machine) {
  auto engine = std::make_shared<Engine>(root, machine);
  engine->objc.Run([&] {
    if (engine->framework.is_virtual_machine.OnClass()) {
      throw std::runtime_error("this is a virtual machine, which has no Neural Engine");
    }
    if (!engine->framework.has_engine.OnClass())
      throw std::runtime_error("the system reports no Neural Engine");
  });
  return std::make_unique<InMemoryDevice>(std::move(engine));
}

}  // namespace ane::apple
