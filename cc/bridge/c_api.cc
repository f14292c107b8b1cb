// The only source of libjax_ane that the extension lacks. It owns the runtime of a process without Python.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>

#include "bridge/bridge.h"
#include "bridge/include/jax_ane.h"
#include "mil/blob.h"
#include "runtime/runtime.h"

namespace ane {
namespace {

using Mistake = std::invalid_argument;
static_assert(std::size(jax_ane_type{}.shape) == mil::kMaxRank);

// pip puts this library in jax_ane/lib, and OpenBLAS in scipy_openblas32/lib. A Mac uses neither path.
std::string InstalledOpenBlas() {
  namespace fs = std::filesystem;
  Dl_info self;
  if (dladdr(reinterpret_cast<void*>(&InstalledOpenBlas), &self) != 0) {
    std::error_code absent;
    const fs::path packages = fs::canonical(self.dli_fname, absent).parent_path().parent_path().parent_path();
    for (const auto& entry : fs::directory_iterator(packages / "scipy_openblas32/lib", absent)) {
      if (entry.path().filename().string().starts_with("libscipy_openblas")) return entry.path();
    }
  }
  return "libopenblas.so.0";
}

Options ProcessOptions() {
  Options options = OptionsFromEnvironment();
  if (options.openblas_path.empty()) options.openblas_path = InstalledOpenBlas();
  return options;
}

struct Process {
  const int id = getpid();
  Stats stats;
  std::optional<Runtime> runtime{std::in_place, ProcessOptions(), stats};
  Bridge bridge{*runtime};
};

// Never destroyed, so that a call during exit gets an error.
Process& TheProcess() {
  static Process* const process = [] {
    auto* const made = new Process;
    // Exit functions run in reverse. Opening first lets us finish before the libraries that opening loads.
    try {
      made->runtime->device();
    } catch (...) {
      delete made;
      throw;
    }
    std::atexit([] {
      if (getpid() != process->id) return;
      process->bridge.Close();
      process->runtime.reset();
    });
    return made;
  }();
  return *process;
}

Bridge& TheBridge() { return TheProcess().bridge; }

thread_local std::string last_error;

template <class Body>
jax_ane_status Guarded(Body body) noexcept {
  try {
    body();
    return JAX_ANE_OK;
  } catch (const Mistake& error) {
    last_error = error.what();
    return JAX_ANE_MISTAKE;
  } catch (const std::exception& error) {
    last_error = error.what();
  } catch (...) {
    last_error = "unknown native failure";
  }
  return JAX_ANE_FAILURE;
}

template <class T>
T* Given(T* pointer, const char* name) {
  if (!pointer) throw Mistake(std::string("`") + name + "` is NULL");
  return pointer;
}

template <class T>
std::span<const T> Items(const T* items, size_t count, const char* name) {
  return {count > 0 ? Given(items, name) : items, count};
}

std::string_view Bytes(const void* data, size_t size_bytes, const char* name) {
  return {Items(static_cast<const char*>(data), size_bytes, name).data(), size_bytes};
}

mil::Type TypeOf(const jax_ane_type& type) {
  const std::optional<mil::DType> dtype = mil::DTypeNamed(Given(type.dtype, "dtype"));
  if (!dtype || dtype == mil::DType::kString)
    throw Mistake(std::string("unknown dtype '") + type.dtype + "'");
  if (type.rank > mil::kMaxRank)
    throw Mistake("the rank is " + std::to_string(type.rank) + ", but at most 5");
  return {*dtype, {type.shape, type.shape + type.rank}};
}

Bridge::Bindings BindingsOf(std::span<const jax_ane_binding> given) {
  Bridge::Bindings bindings;
  for (const jax_ane_binding& binding : given)
    bindings.emplace_back(Given(binding.name, "name"), binding.surface);
  return bindings;
}

// Calls `copy(row, offset in the dense tensor, size)` for each row.
template <class Copy>
void CopyRows(jax_ane_handle surface, size_t size_bytes, Copy copy) {
  const Bridge::View view = TheBridge().NewView(surface);
  const size_t expected = view.rows * view.row_bytes;
  for (size_t i = 0; size_bytes == expected && i < view.rows; ++i) {
    copy(static_cast<char*>(view.data) + i * view.stride_bytes, i * view.row_bytes, view.row_bytes);
  }
  TheBridge().Release(view.handle);
  if (size_bytes != expected) {
    throw Mistake("the tensor has " + std::to_string(expected) + " bytes, not " + std::to_string(size_bytes));
  }
}

}  // namespace
}  // namespace ane

using namespace ane;

const char* jax_ane_error() { return last_error.c_str(); }

jax_ane_status jax_ane_device(const char** name) {
  return Guarded([&] { *Given(name, "name") = TheBridge().DeviceName() == "ane" ? "ane" : "emulator"; });
}

jax_ane_status jax_ane_pack_weights(const jax_ane_blob* blobs, size_t count, uint64_t* offsets, void** file,
                                    size_t* file_bytes) {
  return Guarded([&] {
    mil::BlobWriter writer;
    for (size_t i = 0; const jax_ane_blob& blob : Items(blobs, count, "blobs")) {
      const mil::Literal added = writer.Add(TypeOf(blob.type), Bytes(blob.data, blob.size_bytes, "data"));
      Given(offsets, "offsets")[i++] = std::get<mil::BlobRef>(added.data).offset;
    }
    void*& copy = *Given(file, "file");
    const size_t size = *Given(file_bytes, "file_bytes") = writer.file().size();
    if (!(copy = std::malloc(std::max<size_t>(size, 1)))) throw std::bad_alloc();
    std::memcpy(copy, writer.file().data(), size);
  });
}

jax_ane_status jax_ane_compile(const char* text, const void* weights, size_t weights_bytes,
                               jax_ane_handle* program) {
  return Guarded([&] {
    *Given(program, "program") = 0;
    *program = TheBridge().Compile("main", Given(text, "text"),
                                   std::string(Bytes(weights, weights_bytes, "weights")));
  });
}

jax_ane_status jax_ane_type_of(jax_ane_handle program, const char* name, jax_ane_type* type) {
  return Guarded([&] {
    const mil::Signature signature = TheBridge().SignatureOf(program);
    for (const auto* ports : {&signature.inputs, &signature.outputs}) {
      const auto port = std::ranges::find(*ports, std::string(Given(name, "name")), &mil::Port::name);
      if (port == ports->end()) continue;
      // The names are string literals, so they end in a zero and last.
      *Given(type, "type") = {NameOf(port->type.dtype).data(), port->type.shape.size(), {}};
      std::ranges::copy(port->type.shape, type->shape);
      return;
    }
    throw Mistake(std::string("the program has no input or output `") + name + "`");
  });
}

jax_ane_status jax_ane_evaluate(jax_ane_handle program, const jax_ane_binding* inputs, size_t input_count,
                                const jax_ane_binding* outputs, size_t output_count) {
  return Guarded([&] {
    TheBridge().Evaluate(program, BindingsOf(Items(inputs, input_count, "inputs")),
                         BindingsOf(Items(outputs, output_count, "outputs")));
  });
}

jax_ane_status jax_ane_new_surface(const jax_ane_type* type, jax_ane_handle* surface) {
  return Guarded([&] {
    *Given(surface, "surface") = 0;
    *surface = TheBridge().NewSurface(TypeOf(*Given(type, "type")));
  });
}

jax_ane_status jax_ane_write(jax_ane_handle surface, const void* data, size_t size_bytes) {
  return Guarded([&] {
    const char* const dense = static_cast<const char*>(Given(data, "data"));
    CopyRows(surface, size_bytes,
             [&](char* row, size_t at, size_t size) { std::memmove(row, dense + at, size); });
  });
}

jax_ane_status jax_ane_read(jax_ane_handle surface, void* data, size_t size_bytes) {
  return Guarded([&] {
    char* const dense = static_cast<char*>(Given(data, "data"));
    CopyRows(surface, size_bytes,
             [&](char* row, size_t at, size_t size) { std::memmove(dense + at, row, size); });
  });
}

jax_ane_status jax_ane_new_view(jax_ane_handle surface, jax_ane_view* view) {
  return Guarded([&] {
    *Given(view, "view") = {};
    const Bridge::View made = TheBridge().NewView(surface);
    *view = {made.handle, made.data, made.rows, made.row_bytes, made.stride_bytes};
  });
}

jax_ane_status jax_ane_release(jax_ane_handle handle) {
  return Guarded([&] {
    if (handle != 0 && !TheBridge().Release(handle))
      throw Mistake("the handle was released already, or never made");
  });
}
