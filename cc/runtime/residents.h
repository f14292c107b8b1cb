// Weights that the user has declared frozen, which keep their surfaces from run to run.
//
// An address identifies values only while nobody can write to it or free it. Whoever pins one vouches for
// that until they unpin it.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/surface_pool.h"
#include "runtime/transfer.h"

namespace ane {

// A weight in float16, at WeightExponent(*magnitude).
struct StagedWeight {
  const void* source;  // Never read: an address does not identify values, and only guides eviction.
  Layout layout;
  std::optional<Magnitude> magnitude;   // Empty if the weight is not finite.
  std::vector<SharedSurface> surfaces;  // One for each tile.
};
using SharedWeight = std::shared_ptr<const StagedWeight>;

// Thread-safe.
class Residents {
 public:
  // Pins nest: the surfaces go with an address's last one.
  void Pin(const void* address);
  void Unpin(const void* address);
  size_t StagedBytes(const void* address);

  // Returns what `stage` returns, which for a pinned weight it calls only once for each layout.
  SharedWeight Get(const Array& weight, const Layout& layout, const std::function<SharedWeight()>& stage);

 private:
  struct Entry {
    int pins = 0;      // Guarded by `mutex_`.
    std::mutex mutex;  // Held while staging.
    std::vector<std::pair<Array::Type, SharedWeight>> staged;
  };

  std::shared_ptr<Entry> Find(const void* address);

  std::mutex mutex_;
  std::map<const void*, std::shared_ptr<Entry>> entries_;
};

}  // namespace ane
