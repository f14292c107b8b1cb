// Builds a schedule's buffers and steps from views, and tracks when each buffer may be read.
#pragma once

#include <variant>
#include <vector>

#include "emulator/steps.h"

namespace ane::emulator {

// A node of a MapStep.
struct NodeId {
  int step, index;
};

class StepBuilder {
 public:
  View NewBuffer(Storage::Kind kind, size_t place, const mil::Shape& shape, size_t row_stride);
  View Dense(const mil::Shape& shape);
  View Constant(const std::vector<Half>& values, const mil::Type& type);
  bool IsWhole(const View& view) const { return view.count() == schedule_.buffers[view.buffer].count; }

  // The same elements, moved if reading them in order would jump about in memory.
  View Streamable(const View& view);
  View Reshaped(const View& view, const mil::Shape& shape);
  void Multiply(const View& a, bool transpose_a, const View& b, bool transpose_b, const View& c,
                bool has_taps = false);

  bool HasRoom(int step, size_t count) const;
  // The last step if it can take a node that must not run before step `earliest`, or else a new one.
  int OpenMap(int earliest, size_t count);
  NodeId ReadIn(int step, const View& view);
  NodeId Read(const View& view);
  void Store(NodeId node, const View& to);
  MapStep& Map(int step) { return std::get<MapStep>(schedule_.steps[step]); }
  MapStep::Node& Node(NodeId id) { return Map(id.step).nodes[id.index]; }

  int Append(Step step);
  void MarkWritten(const View& view, int step);
  int ReadyAt(const View& view) const { return ready_[view.buffer]; }

  Schedule Finish(mil::Signature signature) &&;

 private:
  // A dense copy.
  View Copied(const View& view);
  View MatrixOperand(View view, bool transpose, const View& result);

  Schedule schedule_;
  std::vector<int> ready_;  // For each buffer, the first step that may read it.
};

}  // namespace ane::emulator
