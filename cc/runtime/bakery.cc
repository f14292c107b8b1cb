#include "runtime/bakery.h"

#include <algorithm>
#include <deque>

#include "mil/bake.h"
#include "mil/parser.h"
#include "mil/printer.h"

namespace ane {

size_t Bakery::Sweep() {
  std::lock_guard lock(mutex_);
  std::erase_if(entries_, [](const Entry& entry) {
    return std::ranges::any_of(entry.weights, [](const auto& weight) { return weight.expired(); });
  });
  return entries_.size();
}

std::shared_ptr<Executable> Bakery::ProgramFor(const std::string& mil, const WeightTiles& inputs,
                                               const Loader& load) {
  Sweep();
  Entry wanted;
  for (const auto& [position, input] : inputs) {
    wanted.inputs.emplace_back(position, input.weight->surfaces[input.tile].get());
    wanted.weights.push_back(input.weight);
  }
  std::lock_guard lock(mutex_);
  for (const Entry& entry : entries_) {
    if (entry.inputs == wanted.inputs && entry.mil == mil) return entry.program;
  }
  if (entries_.size() >= kMaxPrograms) return nullptr;

  std::deque<SurfaceLock> locks;
  std::map<size_t, mil::BakedInput> values;
  for (const auto& [position, input] : inputs) {
    const StagedWeight& weight = *input.weight;
    values[position] = {locks.emplace_back(*weight.surfaces[input.tile], Surface::Access::kRead).data<Half>(),
                        RowStrideBytes(weight.layout[input.tile].slot().columns) / sizeof(Half),
                        weight.baking == Baking::kInt8};
  }
  mil::Baked baked = mil::Bake(mil::Parse(mil), values);
  locks.clear();
  wanted.mil = mil;
  wanted.program = load(mil::Print(baked.program), std::move(baked.weights), entries_.size() + 1);
  return entries_.emplace_back(std::move(wanted)).program;
}

}  // namespace ane
