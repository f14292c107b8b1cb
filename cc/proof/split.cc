#include <algorithm>
#include <map>

#include "mil/types.h"
#include "proof/form.h"

namespace ane::proof {
namespace {

using mil::Operation;
using mil::ValueId;

// Names of one length sort as their numbers do (C8).
std::string PortName(const char* prefix, size_t number) {
  return prefix + std::to_string(1000000 + number).substr(1);
}

// Operations fall into stages. A stage is one program, and then the host's concatenations.
class Splitter {
 public:
  explicit Splitter(const mil::Program& program)
      : program_(program), form_(SignatureOf(program)), values_(program.operations.size()) {}

  Form Build(int pieces) && {
    const mil::Signature signature = SignatureOf(program_);
    size_t surface = 0;
    for (const mil::Port& port : signature.inputs) surfaces_[port.value] = surface++;
    for (const mil::Port& port : signature.outputs) surfaces_[port.value] = surface++;
    AssignRoles();
    const int stages = AssignStages(pieces);
    for (ValueId id = 0; id < std::ssize(values_); ++id) {
      if (values_[id].role != Role::kRepeated) KeepArguments(id, values_[id]);
    }
    for (int stage = 0; stage < stages; ++stage) {
      AddRun(stage);
      for (ValueId id = 0; id < std::ssize(values_); ++id) {
        if (values_[id].role == Role::kHost && values_[id].stage == stage) AddConcat(id);
      }
    }
    return std::move(form_);
  }

 private:
  enum class Role {
    kInput,
    kRepeated,  // Constants, and what no surface can hold (C1): every program that needs one computes it.
    kDevice,
    kHost,
  };
  struct Value {
    Role role = Role::kInput;
    bool is_constant = false;
    int stage = 0;
    int ready = 0;  // The first stage whose program can use it.
  };

  std::vector<ValueId> ArgumentsOf(ValueId id) const {
    std::vector<ValueId> all;
    for (const auto& [name, values] : program_.operations[id].arguments) {
      all.insert(all.end(), values.begin(), values.end());
    }
    return all;
  }

  void AssignRoles() {
    for (ValueId id = 0; id < std::ssize(values_); ++id) {
      const Operation& operation = program_.operations[id];
      if (operation.is_input()) continue;
      Value& value = values_[id];
      value.is_constant =
          std::ranges::all_of(ArgumentsOf(id), [&](ValueId x) { return values_[x].is_constant; });
      const auto repeated = [&](ValueId x) { return values_[x].role == Role::kRepeated; };
      if (!surfaces_.contains(id) && (value.is_constant || operation.type.dtype != mil::DType::kFp16)) {
        value.role = Role::kRepeated;
      } else if (operation.kind == "concat" &&
                 std::ranges::none_of(operation.arguments.at("values"), repeated)) {
        value.role = Role::kHost;
      } else {
        value.role = Role::kDevice;
      }
    }
  }

  // Returns their number.
  int AssignStages(int pieces) {
    const int64_t total = std::ranges::count(values_, Role::kDevice, &Value::role);
    int64_t seen = 0;
    int last = 0;
    for (ValueId id = 0; id < std::ssize(values_); ++id) {
      Value& value = values_[id];
      if (value.role == Role::kDevice) value.stage = static_cast<int>(seen++ * pieces / total);
      for (ValueId x : ArgumentsOf(id)) {
        value.stage = std::max(value.stage, value.role == Role::kHost ? values_[x].stage : values_[x].ready);
      }
      value.ready = value.stage + (value.role == Role::kHost);
      last = std::max(last, value.stage);
    }
    return last + 1;
  }

  size_t SurfaceOf(ValueId id) {
    if (!surfaces_.contains(id)) surfaces_[id] = form_.AddSurface(program_.operations[id].type);
    return surfaces_[id];
  }

  // Gives a surface to each argument that `user` does not find in its own program.
  void KeepArguments(ValueId id, const Value& user) {
    for (ValueId x : ArgumentsOf(id)) {
      const Value& value = values_[x];
      if (value.role == Role::kRepeated) {
        if (!value.is_constant) KeepArguments(x, user);
      } else if (value.role != user.role || value.stage != user.stage) {
        SurfaceOf(x);
      }
    }
  }

  void AddRun(int stage) {
    mil::Builder builder;
    Form::Run run;
    std::map<ValueId, ValueId> local;
    const std::function<ValueId(ValueId)> translate = [&](ValueId x) {
      if (const auto found = local.find(x); found != local.end()) return found->second;
      const Operation& operation = program_.operations[x];
      if (values_[x].role == Role::kRepeated) return local[x] = CopyInto(builder, operation, translate);
      run.inputs.push_back(SurfaceOf(x));
      return local[x] = builder.Input(PortName("in", run.inputs.size()), operation.type);
    };
    for (ValueId id = 0; id < std::ssize(values_); ++id) {
      if (values_[id].role != Role::kDevice || values_[id].stage != stage) continue;
      local[id] = CopyInto(builder, program_.operations[id], translate);
      if (!surfaces_.contains(id)) continue;
      run.outputs.push_back(surfaces_[id]);
      builder.Output(PortName("out", run.outputs.size()), local[id]);
    }
    if (run.outputs.empty()) return;
    run.program = builder.program();
    form_.steps.push_back(std::move(run));
  }

  void AddConcat(ValueId id) {
    const mil::Type& whole = program_.operations[id].type;
    const mil::ArgumentReader in(program_, program_.operations[id]);
    const size_t axis = in.Axis("axis", whole.shape.size());
    const size_t blocks = mil::NumElements({whole.shape.begin(), whole.shape.begin() + axis});
    Form::Rows to{SurfaceOf(id), 0, SurfaceBytes(whole) / blocks};
    for (ValueId x : in.Values("values")) {
      const mil::Type& part = in.TypeOf(x);
      const size_t stride_bytes = SurfaceBytes(part) / blocks;
      const size_t size_bytes =
          axis + 1 < whole.shape.size() ? stride_bytes : part.columns() * SizeBytes(part.dtype);
      form_.steps.push_back(Form::Copy{{SurfaceOf(x), 0, stride_bytes}, to, blocks, size_bytes});
      to.offset_bytes += size_bytes;
    }
  }

  const mil::Program& program_;
  Form form_;
  std::vector<Value> values_;
  std::map<ValueId, size_t> surfaces_;
};

}  // namespace

Form Split(const mil::Program& program, int pieces) { return Splitter(program).Build(pieces); }

}  // namespace ane::proof
