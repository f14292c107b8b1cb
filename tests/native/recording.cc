#include "recording.h"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <sstream>
#include <stdexcept>

namespace ane::test {
namespace {

namespace fs = std::filesystem;

std::vector<Recording> recordings;

std::string Read(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

Buffers ReadBuffers(const fs::path& folder, const std::string& stem) {
  Buffers buffers;
  for (fs::path path; fs::exists(path = folder / (stem + std::to_string(buffers.size())));) {
    const std::string bytes = Read(path);
    std::memcpy(buffers.emplace_back(bytes.size() / sizeof(float)).data(), bytes.data(), bytes.size());
  }
  return buffers;
}

}  // namespace

void LoadRecordings(const fs::path& folder) {
  std::vector<fs::path> paths(fs::directory_iterator{folder}, {});
  if (paths.empty()) throw std::runtime_error("no recordings in " + folder.string());
  std::sort(paths.begin(), paths.end());
  for (const fs::path& path : paths) {
    Recording& recording = recordings.emplace_back();
    recording.kernel.key = recording.kernel.name = path.filename();
    recording.kernel.plan = Read(path / "plan");
    recording.kernel.forward_mil = Read(path / "forward.mil");
    recording.kernel.backward_mil = Read(path / "backward.mil");
    recording.operands = ReadBuffers(path, "operand");
    recording.weights = ReadBuffers(path, "weight");
    recording.cotangents = ReadBuffers(path, "cotangent");
    recording.results = ReadBuffers(path, "result");
    recording.gradients = ReadBuffers(path, "gradient");
  }
}

const std::vector<Recording>& Recordings() { return recordings; }

Options EmulatorOptions(const std::string& chip) {
  Options options;
  options.device = Options::Choice::kEmulator;
  options.chip = chip;
  options.openblas_path = PLAIN_BLAS;
  return options;
}

}  // namespace ane::test
