#include <map>

#include "base/buffer.h"
#include "emulator/steps.h"

namespace ane::emulator {
namespace {

constexpr size_t kAlignmentElements = 32;

std::vector<int> BuffersOf(const MapStep& step) {
  std::vector<int> buffers;
  for (const MapStep::Node& node : step.nodes) {
    if (node.source) buffers.push_back(node.source->buffer);
    for (const View& view : node.stores) buffers.push_back(view.buffer);
    for (const MapStep::Fold& fold : node.folds) buffers.push_back(fold.to.buffer);
  }
  return buffers;
}

std::vector<int> BuffersOf(const TransposeStep& step) { return {step.from.buffer, step.to.buffer}; }
std::vector<int> BuffersOf(const RowStep& step) { return {step.from.buffer, step.to.buffer}; }
std::vector<int> BuffersOf(const MatmulStep& step) { return {step.a.buffer, step.b.buffer, step.c.buffer}; }

void AssignSlots(MapStep& step) {
  std::vector<int> last_use(step.nodes.size()), free;
  for (size_t i = 0; i < step.nodes.size(); ++i) {
    last_use[i] = i;
    if (step.nodes[i].source) continue;
    for (int operand : step.nodes[i].operands) last_use[operand] = i;
  }
  for (size_t i = 0; i < step.nodes.size(); ++i) {
    if (free.empty() || step.nodes[i].uniform()) free.push_back(step.slots++);
    step.nodes[i].slot = free.back();
    free.pop_back();
    for (size_t j = 0; j <= i; ++j) {
      if (last_use[j] == static_cast<int>(i) && !step.nodes[j].uniform()) free.push_back(step.nodes[j].slot);
    }
  }
}

}  // namespace

void AssignMemory(Schedule& schedule) {
  std::vector<std::vector<int>> used(schedule.steps.size());
  std::vector<size_t> last_use(schedule.buffers.size());
  for (size_t i = 0; i < schedule.steps.size(); ++i) {
    if (auto* map = std::get_if<MapStep>(&schedule.steps[i])) AssignSlots(*map);
    used[i] = std::visit([](const auto& step) { return BuffersOf(step); }, schedule.steps[i]);
    std::erase_if(used[i],
                  [&](int buffer) { return schedule.buffers[buffer].kind != Storage::Kind::kArena; });
    for (int buffer : used[i]) last_use[buffer] = i;
  }

  std::map<size_t, size_t> taken;  // From the start of each live buffer to its end.
  std::vector<bool> placed(schedule.buffers.size());
  for (size_t i = 0; i < schedule.steps.size(); ++i) {
    for (int buffer : used[i]) {
      if (placed[buffer]) continue;
      placed[buffer] = true;
      const size_t count = RoundUp(schedule.buffers[buffer].count, kAlignmentElements);
      size_t place = 0;
      for (auto next = taken.begin(); next != taken.end() && next->first < place + count; ++next)
        place = next->second;
      taken[place] = place + count;
      schedule.buffers[buffer].place = place;
      schedule.arena_count = std::max(schedule.arena_count, place + count);
    }
    for (int buffer : used[i]) {
      if (last_use[buffer] == i) taken.erase(schedule.buffers[buffer].place);
    }
  }
}

}  // namespace ane::emulator
