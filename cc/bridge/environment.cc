#include "bridge/environment.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <string>

#include "device/chips.h"

namespace ane {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxBackoffSeconds = 3600;

std::string Variable(const char* name, const std::string& fallback = "") {
  const char* const value = std::getenv(name);
  return value && *value ? value : fallback;
}

[[noreturn]] void Refuse(const char* name, const std::string& expected) {
  throw std::invalid_argument(std::string(name) + " must be " + expected + "; got '" + Variable(name) + "'");
}

Options::Choice DeviceChoice() {
  const std::string name = Variable("JAX_ANE_DEVICE", "auto");
  if (name == "auto") return Options::Choice::kAuto;
  if (name == "ane") return Options::Choice::kAne;
  if (name == "emulator") return Options::Choice::kEmulator;
  Refuse("JAX_ANE_DEVICE", "one of auto, ane, emulator");
}

// pip puts this library in jax_ane/lib, and OpenBLAS in scipy_openblas32/lib. A Mac uses neither path.
std::string OpenBlasPath() {
  Dl_info self;
  if (dladdr(reinterpret_cast<void*>(&OptionsFromEnvironment), &self) != 0) {
    std::error_code absent;
    const fs::path packages = fs::canonical(self.dli_fname, absent).parent_path().parent_path().parent_path();
    for (const auto& entry : fs::directory_iterator(packages / "scipy_openblas32/lib", absent)) {
      if (entry.path().filename().string().starts_with("libscipy_openblas")) return entry.path();
    }
  }
  return "libopenblas.so.0";
}

std::string CacheDir() {
  const std::string home = Variable("HOME");
#ifdef __APPLE__
  const std::string usual = home.empty() ? "" : home + "/Library/Caches";
#else
  const std::string usual = Variable("XDG_CACHE_HOME", home.empty() ? "" : home + "/.cache");
#endif
  std::string folder = Variable("JAX_ANE_CACHE_DIR", usual.empty() ? "" : usual + "/jax_ane");
  // Only a shell expands the tilde, and Python must find the same folder.
  if (!home.empty() && (folder == "~" || folder.starts_with("~/"))) folder = home + folder.substr(1);
  return folder.empty() ? "" : fs::absolute(folder).string();
}

double BackoffSeconds() {
  const std::string text = Variable("JAX_ANE_BACKOFF_SECONDS");
  if (text.empty()) return proof::Settings().backoff_seconds;
  char* end;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end == '\0' && seconds >= 0 && seconds <= kMaxBackoffSeconds) return seconds;
  Refuse("JAX_ANE_BACKOFF_SECONDS", "a number from 0 to " + std::to_string(kMaxBackoffSeconds));
}

}  // namespace

Options OptionsFromEnvironment() {
  Options options;
  options.device = DeviceChoice();
  options.chip = ChipNamed(Variable("JAX_ANE_CHIP", options.chip)).name;
  if (const std::string root = Variable("JAX_ANE_SYSTEM_ROOT"); !root.empty()) {
    if (!fs::is_directory(root)) Refuse("JAX_ANE_SYSTEM_ROOT", "a directory, or unset");
    options.system_root = fs::absolute(root);
  }
  options.openblas_path = Variable("JAX_ANE_OPENBLAS", OpenBlasPath());
  options.proof.cache_dir = CacheDir();
  options.proof.backoff_seconds = BackoffSeconds();
  return options;
}

}  // namespace ane
