// Everything that calls share: the device, the caches and the totals.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/blas.h"
#include "device/device.h"
#include "emulator/emulator.h"
#include "proof/probe.h"
#include "proof/settings.h"
#include "runtime/bakery.h"
#include "runtime/lru_cache.h"
#include "runtime/null_device.h"
#include "runtime/plan.h"
#include "runtime/ranges.h"
#include "runtime/residents.h"
#include "runtime/stats.h"
#include "runtime/surface_pool.h"
#include "runtime/ticket_store.h"
#include "runtime/transfer.h"

namespace ane {

namespace proof {
class Ladder;
}

struct Options {
  enum class Choice { kAuto, kAne, kEmulator };
  Choice device = Choice::kAuto;
  std::string chip = "portable";  // What the emulator imitates.
  std::string system_root;        // The prefix of Apple's libraries, which is empty on a Mac.
  std::string openblas_path;      // Used where there is no Accelerate.
  proof::Settings proof;
  bool is_quiet = false;  // Whether to announce nothing.
};

// What a forward call leaves for its backward call.
struct Tape {
  std::string key;
  std::shared_ptr<const Plan> plan;  // Which `ranges` points to.
  Ranges ranges;
  std::vector<SharedSurface> slots;  // Null for those that the backward phase does not need.
  WeightTiles baked;                 // By slot.
};

// Thread-safe. Constructing one opens nothing and starts no thread.
class Runtime {
 public:
  // The totals may outlive the runtime, and then show whether it left anything behind.
  Runtime(Options options, Stats& stats);

  const Options& options() const { return options_; }
  Stats& stats() { return stats_; }
  TicketStore<StagedWeight>& weights() { return weights_; }
  Residents& residents() { return residents_; }
  TicketStore<Tape>& tapes() { return tapes_; }

  // These open the device on first use. If that fails they throw, and the next call tries again.
  // Whatever is loaded on this device passes the checker and proves itself first (proof/ladder.h).
  Device& device() { return *Open().device; }
  SurfacePool& pool() { return *Open().pool; }
  NullDevice& null_device() { return *Open().null_device; }
  const Blas& blas() { return *Open().blas; }
  const std::string& description() { return Open().description; }

  // Parsed or compiled on first use.
  std::shared_ptr<const Plan> PlanFor(const std::string& key, const std::string& text);
  std::shared_ptr<Executable> ProgramFor(const std::string& name, const std::string& mil,
                                         proof::ProbeMaker probes = nullptr);
  // Null, with a notice, if no more baked programs fit. `probes` makes the inputs that are left.
  std::shared_ptr<Executable> BakedProgramFor(const std::string& name, const std::string& mil,
                                              const WeightTiles& inputs, proof::ProbeMaker probes);
  void Unpin(const void* address, Baking baking);
  std::shared_ptr<const WideProgram> WideProgramFor(const std::string& name, const std::string& mil);

  // Writes one line to standard error, unless the topic has had its line.
  void AnnounceOnce(const std::string& topic, const std::string& message);

 private:
  struct Backend {
    std::shared_ptr<Blas> blas;
    std::unique_ptr<Device> device;
    proof::Ladder* ladder;  // The same object.
    std::unique_ptr<SurfacePool> pool;
    std::unique_ptr<NullDevice> null_device;
    std::string description;
  };

  const Backend& Open();
  std::shared_ptr<Blas> EmulatorBlas() const;

  const Options options_;
  Stats& stats_;
  std::mutex open_mutex_, announce_mutex_;
  std::set<std::string> announced_;
  std::optional<Backend> backend_;  // Declared before all that it must outlive.
  LruCache<const Plan> plans_;
  LruCache<Executable> programs_;
  LruCache<const WideProgram> wide_programs_;
  TicketStore<StagedWeight> weights_;
  Residents residents_;
  Bakery bakery_;
  TicketStore<Tape> tapes_;
};

}  // namespace ane
