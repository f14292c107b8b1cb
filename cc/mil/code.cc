#include "mil/code.h"

#include <mutex>
#include <optional>
#include <utility>

#include "mil/parser.h"

namespace ane::mil {
namespace {

Program WithoutDeadValues(const Program& program) {
  const std::vector<bool> live = LiveValues(program);
  std::vector<ValueId> new_ids(live.size());
  Program result;
  for (size_t id = 0; id < live.size(); ++id) {
    if (!live[id]) continue;
    new_ids[id] = result.operations.size();
    for (auto& [name, values] : result.operations.emplace_back(program.operations[id]).arguments) {
      for (ValueId& value : values) value = new_ids[value];
    }
  }
  for (ValueId output : program.outputs) result.outputs.push_back(new_ids[output]);
  return result;
}

}  // namespace

struct Code::State {
  std::mutex mutex;
  std::optional<Program> program;
  std::optional<std::string> text;
  Dialect dialect = Dialect::k1_3;
};

Code::Code(std::string text) : state_(std::make_shared<State>()) { state_->text = std::move(text); }

Code::Code(const Program& program, Dialect dialect) : state_(std::make_shared<State>()) {
  state_->program = WithoutDeadValues(program);
  state_->dialect = dialect;
}

const Program& Code::program() const {
  std::lock_guard lock(state_->mutex);
  if (!state_->program) state_->program = Parse(*state_->text);
  return *state_->program;
}

const std::string& Code::text() const {
  std::lock_guard lock(state_->mutex);
  if (!state_->text) state_->text = Print(*state_->program, state_->dialect);
  return *state_->text;
}

}  // namespace ane::mil
