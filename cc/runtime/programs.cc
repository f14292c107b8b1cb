#include "runtime/programs.h"

#include <algorithm>
#include <deque>

#include "mil/bake.h"

namespace ane {
namespace {

// This bounds memory only. A program that has been unloaded must be compiled again in any case.
constexpr size_t kMaxRemembered = proof::Loader::kMaxLoaded;

mil::Baked BakeTiles(const mil::Program& program, const WeightTiles& inputs) {
  std::deque<SurfaceLock> locks;
  std::map<size_t, mil::BakedInput> values;
  for (const auto& [position, input] : inputs) {
    const StagedWeight& weight = *input.weight;
    values[position] = {locks.emplace_back(*weight.surfaces[input.tile], Surface::Access::kRead).data<Half>(),
                        RowStrideBytes(weight.layout[input.tile].slot().columns) / sizeof(Half),
                        weight.baking == Baking::kInt8};
  }
  return mil::Bake(program, values);
}

}  // namespace

Programs::Programs(proof::Ladder& ladder, Stats& stats)
    : ladder_(ladder), stats_(stats), codes_(kMaxRemembered), streaming_(kMaxRemembered) {}

mil::Code Programs::CodeOf(const std::string& mil) {
  return *codes_.Get(mil, [&] { return std::make_shared<const mil::Code>(mil); });
}

std::shared_ptr<Executable> Programs::Streaming(const Request& request) {
  return streaming_.Get(request.mil, [&] {
    return ladder_.Load({.name = request.name,
                         .code = CodeOf(request.mil),
                         .weights = "",
                         .is_backward = request.is_backward},
                        request.probes);
  });
}

std::shared_ptr<Executable> Programs::Baked(const Request& request, const WeightTiles& inputs) {
  Sweep();
  BakedProgram wanted;
  for (const auto& [position, input] : inputs) {
    wanted.inputs.emplace_back(position, input.weight->surfaces[input.tile].get());
    wanted.weights.push_back(input.weight);
  }
  std::lock_guard lock(baked_mutex_);
  for (const BakedProgram& known : baked_) {
    if (known.inputs == wanted.inputs && known.original.text() == request.mil) return known.program;
  }
  if (baked_.size() >= proof::Loader::kMaxWithWeights) return nullptr;

  wanted.original = CodeOf(request.mil);
  mil::Baked baked = BakeTiles(wanted.original.program(), inputs);
  stats_.weight_bytes_baked += baked.weights.size();
  wanted.program = ladder_.Load({.name = request.name,
                                 .code = mil::Code(baked.program),
                                 .weights = std::move(baked.weights),
                                 .is_backward = request.is_backward},
                                request.probes);
  return baked_.emplace_back(std::move(wanted)).program;
}

void Programs::Sweep() {
  std::lock_guard lock(baked_mutex_);
  std::erase_if(baked_, [](const BakedProgram& baked) {
    return std::ranges::any_of(baked.weights, [](const auto& weight) { return weight.expired(); });
  });
}

}  // namespace ane
