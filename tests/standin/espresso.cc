// Espresso's `e5rt_` functions. They refuse whatever the real ones are reported to refuse.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <memory>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "control.h"
#include "engine.h"

namespace {

namespace fs = std::filesystem;

// What a handle points to. It counts in `live_objects`, and does not keep alive what it was made from.
struct Object {
  Object() {
    standin_add("live_objects", 1);
    std::lock_guard lock(mutex);
    all.insert(this);
  }
  Object(const Object&) = delete;
  virtual ~Object() {
    standin_add("live_objects", -1);
    std::lock_guard lock(mutex);
    all.erase(this);
  }

  // Leaked, since programs may be released as the process ends.
  static inline std::mutex& mutex = *new std::mutex;
  static inline std::set<void*>& all = *new std::set<void*>;
};

struct Config : Object {
  fs::path cache;
};
struct Compiler : Object {
  fs::path cache;
};
struct Options : Object {
  uint64_t devices = 7;
};
struct Library : Object {
  std::string mil, weights;
  fs::path bundle;
  EngineSource source() const { return {mil.data(), weights.data(), mil.size(), weights.size()}; }
};
struct Function : Object {
  void* library;
};
struct Recipe : Object {
  void* function;
  bool named = false, allocates = false;
};
struct Operation : Object {
  ~Operation() override {
    if (program) engine_unload(program);
  }
  EngineProgram* program = nullptr;
  fs::path bundle;
  std::vector<void*> buffers[2];
  bool encoded = false;
};
struct Port : Object {
  void* operation;
  EngineSide side;
  size_t index;
};
struct Description : Object {
  uint64_t size;
};
struct Buffer : Object {
  std::vector<char> bytes;
};
struct Stream : Object {
  void* operation = nullptr;
  std::vector<void*> buffers[2];  // As they were bound at encoding.
};

thread_local std::string last_error;

void Require(bool condition, const std::string& reason) {
  if (!condition) throw std::runtime_error(reason);
}

void Check(const char* prefix, EngineError error) {
  if (!error.text) return;
  throw std::runtime_error(prefix + std::string(error.text) +
                           (error.cause ? std::string(": ") + error.cause : "") +
                           (error.root ? std::string(": ") + error.root : ""));
}

template <class T>
T& As(void* handle) {
  std::lock_guard lock(Object::mutex);
  T* object = Object::all.contains(handle) ? dynamic_cast<T*>(static_cast<Object*>(handle)) : nullptr;
  if (!object) standin_violation("an e5rt handle is released, or of the wrong kind");
  Require(object, "Invalid Function Argument");
  return *object;
}

template <class T>
T& New(void** handle) {
  T* object = new T;
  *handle = static_cast<Object*>(object);
  return *object;
}

template <class Body>
int64_t Status(Body body) {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    last_error = standin_setting("no_reasons") ? "" : error.what();
    return 11;
  }
}

std::string Contents(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

size_t RowBytes(const EnginePort& port) {
  const size_t row_bytes =
      standin_setting("padded_buffers") ? port.row_bytes : port.width * port.element_bytes;
  return row_bytes + (standin_setting("wider_rows") ? 64 : 0);
}

EnginePort LayoutOf(const Port& port) {
  return engine_port(As<Operation>(port.operation).program, port.side, port.index);
}

void FindPort(void* handle, EngineSide side, const std::string& name, void** result) {
  const EngineProgram* program = As<Operation>(handle).program;
  for (size_t i = 0; i < engine_port_count(program, side); ++i) {
    if (engine_port(program, side, i).name != name) continue;
    Port& port = New<Port>(result);
    port.operation = handle, port.side = side, port.index = i;
    return;
  }
  Require(false, "no port is called " + name);
}

void Compile(const Compiler& compiler, const fs::path& path, const Options& options, void** result) {
  if (options.devices != 4) standin_violation("a program might silently run on the CPU or the GPU");
  Require(fs::is_regular_file(path) && fs::is_directory(compiler.cache), "Invalid E5 path specified");
  auto library = std::make_unique<Library>();
  library->mil = Contents(path);
  library->weights = Contents(path.parent_path() / "weights/weight.bin");
  Check("MILCompilerForANE error: failed to compile ANE model using ANEF. Error=",
        engine_compile(library->source()));
  fs::create_directory(library->bundle = compiler.cache / "main.bundle");
  *result = static_cast<Object*>(library.release());
}

void Load(const Recipe& recipe, void** result) {
  Require(recipe.named && recipe.allocates, "the options are incomplete");
  const Library& library = As<Library>(As<Function>(recipe.function).library);
  auto operation = std::make_unique<Operation>();
  operation->bundle = library.bundle;
  Check("ANE model load has failed: ", engine_load(library.source(), &operation->program));
  for (EngineSide side : {kEngineInputs, kEngineOutputs})
    operation->buffers[side].resize(engine_port_count(operation->program, side));
  *result = static_cast<Object*>(operation.release());
}

void Encode(Stream& stream, void* handle) {
  Operation& operation = As<Operation>(handle);
  Require(!stream.operation && !operation.encoded, "reset the stream and prepare the operation first");
  for (EngineSide side : {kEngineInputs, kEngineOutputs}) {
    Require(!std::ranges::count(operation.buffers[side], nullptr), "a port is not bound");
    stream.buffers[side] = operation.buffers[side];
  }
  stream.operation = handle;
  operation.encoded = true;
}

void Execute(const Stream& stream) {
  standin_add("evaluations", 1);
  standin_add("e5rt_evaluations", 1);
  Require(stream.operation, "No operations have been encoded");
  const Operation& operation = As<Operation>(stream.operation);
  Require(fs::exists(operation.bundle), "the bundle is gone");
  std::vector<EngineMemory> memory[2];
  for (EngineSide side : {kEngineInputs, kEngineOutputs}) {
    for (size_t i = 0; i < stream.buffers[side].size(); ++i) {
      std::vector<char>& bytes = As<Buffer>(stream.buffers[side][i]).bytes;
      memory[side].push_back({bytes.data(), bytes.size(), RowBytes(engine_port(operation.program, side, i))});
    }
  }
  Check("", engine_evaluate(operation.program, memory[kEngineInputs].data(), memory[kEngineOutputs].data()));
}

}  // namespace

#define E5RT(name, parameters, ...)           \
  extern "C" int64_t e5rt_##name parameters { \
    return Status([&] { __VA_ARGS__; });      \
  }
#define E5RT_RELEASE(family, Type) \
  E5RT(family##_release, (void** handle), delete &As<Type>(*handle); *handle = nullptr)

extern "C" const char* e5rt_get_last_error_message() { return last_error.c_str(); }

// clang-format off
E5RT(e5_compiler_config_options_create, (void** out), New<Config>(out))
E5RT(e5_compiler_config_options_set_cache_bundle_location, (void* config, const char* path),
     As<Config>(config).cache = path)
E5RT(e5_compiler_create_with_config, (void** out, void* config),
     const fs::path cache = As<Config>(config).cache; New<Compiler>(out).cache = cache)
E5RT(e5_compiler_options_create, (void** out), New<Options>(out))
E5RT(e5_compiler_options_set_compute_device_types_mask, (void* options, uint64_t mask),
     As<Options>(options).devices = mask)
E5RT(e5_compiler_options_set_force_recompilation, (void* options, int), As<Options>(options))
E5RT(e5_compiler_options_set_segmenter, (void* options, const char* name),
     As<Options>(options); Require(!std::strcmp(name, "graph"), "unknown segmenter"))
E5RT(e5_compiler_compile, (void* compiler, const char* path, void* options, void** out),
     standin_raise("raise_compile"); Compile(As<Compiler>(compiler), path, As<Options>(options), out))
E5RT(program_library_retain_program_function, (void* library, const char* name, void** out),
     As<Library>(library); Require(!std::strcmp(name, "main"), "no such function");
     New<Function>(out).library = library)
E5RT(precompiled_compute_op_create_options_create_with_program_function, (void** out, void* function),
     As<Function>(function); New<Recipe>(out).function = function)
E5RT(precompiled_compute_op_create_options_set_operation_name, (void* recipe, const char* name),
     As<Recipe>(recipe).named = name && *name)
E5RT(precompiled_compute_op_create_options_set_allocate_intermediate_buffers, (void* recipe, int value),
     As<Recipe>(recipe).allocates = value)
E5RT(execution_stream_operation_create_precompiled_compute_operation_with_options, (void** out, void* recipe),
     standin_raise("raise_load"); Load(As<Recipe>(recipe), out))
E5RT(execution_stream_operation_retain_input_port, (void* operation, const char* name, void** out),
     FindPort(operation, kEngineInputs, name, out))
E5RT(execution_stream_operation_retain_output_port, (void* operation, const char* name, void** out),
     FindPort(operation, kEngineOutputs, name, out))
E5RT(io_port_retain_tensor_desc, (void* port, void** out),
     const EnginePort layout = LayoutOf(As<Port>(port)); New<Description>(out).size = layout.rows * RowBytes(layout))
E5RT(tensor_desc_get_size, (void* description, uint64_t* size), *size = As<Description>(description).size)
E5RT(buffer_object_alloc, (void** out, uint64_t size, uint32_t type),
     Require(type == 0 && size > 0 && size % 64 == 0 && !standin_fault("fail_buffer"), "failed @ AllocMemory");
     New<Buffer>(out).bytes.assign(size, 0x7e))
E5RT(buffer_object_get_data_ptr, (void* buffer, void** data), *data = As<Buffer>(buffer).bytes.data())
E5RT(io_port_bind_buffer_object, (void* handle, void* buffer),
     const Port& port = As<Port>(handle); const EnginePort layout = LayoutOf(port);
     Require(As<Buffer>(buffer).bytes.size() >= layout.rows * RowBytes(layout), "the buffer is too small");
     As<Operation>(port.operation).buffers[port.side][port.index] = buffer)
E5RT(execution_stream_create, (void** out), New<Stream>(out))
E5RT(execution_stream_encode_operation, (void* stream, void* operation), Encode(As<Stream>(stream), operation))
E5RT(execution_stream_execute_sync, (void* stream), standin_raise("raise_evaluate"); Execute(As<Stream>(stream)))
E5RT(execution_stream_operation_release, (void** handle),
     delete &As<Operation>(*handle); *handle = nullptr;
     standin_raise("raise_unload"); Require(!standin_fault("fail_unload"), "injected fail_unload"))
E5RT_RELEASE(e5_compiler_config_options, Config)
E5RT_RELEASE(e5_compiler, Compiler)
E5RT_RELEASE(e5_compiler_options, Options)
E5RT_RELEASE(program_library, Library)
E5RT_RELEASE(program_function, Function)
E5RT_RELEASE(precompiled_compute_op_create_options, Recipe)
E5RT_RELEASE(io_port, Port)
E5RT_RELEASE(tensor_desc, Description)
E5RT_RELEASE(buffer_object, Buffer)
E5RT_RELEASE(execution_stream, Stream)
// clang-format on
