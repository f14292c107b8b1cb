// Programs with resident weights baked in. Each serves one layer, and is unloaded when those weights go.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "device/device.h"
#include "runtime/residents.h"

namespace ane {

// One tile of a staged weight.
struct WeightTile {
  SharedWeight weight;
  size_t tile;
};
using WeightTiles = std::map<size_t, WeightTile>;

// Thread-safe.
class Bakery {
 public:
  // Of the programs that may be loaded (C11). The rest are left for programs that stream their weights.
  static constexpr size_t kMaxPrograms = 80;

  // Takes the program's text and its blob file. It is told how many baked programs there will then be.
  using Loader =
      std::function<std::unique_ptr<Executable>(std::string mil, std::string weights, size_t count)>;

  // The program without the inputs at these positions, or null if there is no room for another.
  std::shared_ptr<Executable> ProgramFor(const std::string& mil, const WeightTiles& inputs,
                                         const Loader& load);
  // Unloads the programs whose weights are no longer resident, and returns how many are left.
  size_t Sweep();

 private:
  struct Entry {
    std::string mil;
    std::vector<std::pair<size_t, const Surface*>> inputs;  // Compared only while `weights` are alive.
    std::vector<std::weak_ptr<const StagedWeight>> weights;
    std::shared_ptr<Executable> program;
  };

  std::mutex mutex_;
  std::vector<Entry> entries_;
};

}  // namespace ane
