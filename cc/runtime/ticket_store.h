// What stays in surfaces between calls is a cache, reached through tickets that travel as ordinary JAX
// values. A miss costs time, never correctness.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <random>

namespace ane {

// Never zero, rising, and never issued twice. The random start makes another process's tickets miss.
using Ticket = uint64_t;

inline Ticket NewTicket() {
  static std::atomic<Ticket> next = [] {
    std::random_device entropy;
    return std::uniform_int_distribution<Ticket>(Ticket{1} << 32, Ticket{1} << 63)(entropy);
  }();
  return next++;
}

// Identifies one execution of an XLA program.
using RunId = int64_t;

// Thread-safe.
template <class Value>
class TicketStore {
 public:
  struct Limits {
    size_t total_bytes;
    size_t older_bytes, older_count;  // For the entries that runs other than the latest one have left.
  };

  explicit TicketStore(Limits limits) : limits_(limits) {}

  // Drops entries, oldest first, until the limits hold with `size_bytes` more. Calling this before
  // allocating lets the new value reuse their surfaces.
  void MakeRoom(RunId run, size_t size_bytes) {
    std::lock_guard lock(mutex_);
    if (run != latest_run_) DropOlder(latest_run_ = run);
    while (!entries_.empty() && bytes_ + size_bytes > limits_.total_bytes) Erase(entries_.begin());
  }

  Ticket Put(RunId run, size_t size_bytes, std::shared_ptr<const Value> value) {
    MakeRoom(run, size_bytes);
    std::lock_guard lock(mutex_);
    const Ticket ticket = NewTicket();
    entries_.emplace(ticket, Entry{run, size_bytes, std::move(value)});
    bytes_ += size_bytes;
    return ticket;
  }

  // These return null on a miss.
  std::shared_ptr<const Value> Find(Ticket ticket) {
    std::lock_guard lock(mutex_);
    const auto found = entries_.find(ticket);
    return found == entries_.end() ? nullptr : found->second.value;
  }
  std::shared_ptr<const Value> Take(Ticket ticket) {
    std::lock_guard lock(mutex_);
    const auto found = entries_.find(ticket);
    if (found == entries_.end()) return nullptr;
    std::shared_ptr<const Value> value = found->second.value;
    Erase(found);
    return value;
  }

  template <class Predicate>
  void DropIf(Predicate drop) {
    std::lock_guard lock(mutex_);
    for (auto it = entries_.begin(); it != entries_.end();) {
      it = drop(*it->second.value) ? Erase(it) : std::next(it);
    }
  }

 private:
  struct Entry {
    RunId run;
    size_t size_bytes;
    std::shared_ptr<const Value> value;
  };
  using Iterator = typename std::map<Ticket, Entry>::iterator;

  Iterator Erase(Iterator it) {
    bytes_ -= it->second.size_bytes;
    return entries_.erase(it);
  }

  void DropOlder(RunId run) {
    size_t bytes = 0, count = 0;
    for (auto it = entries_.end(); it != entries_.begin();) {
      if ((--it)->second.run == run) continue;
      bytes += it->second.size_bytes;
      if (++count > limits_.older_count || bytes > limits_.older_bytes) it = Erase(it);
    }
  }

  const Limits limits_;
  std::mutex mutex_;
  std::map<Ticket, Entry> entries_;  // Oldest first.
  size_t bytes_ = 0;
  RunId latest_run_ = 0;
};

}  // namespace ane
