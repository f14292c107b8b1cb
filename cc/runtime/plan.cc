#include "runtime/plan.h"

#include <algorithm>
#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "runtime/transfer.h"

namespace ane {
namespace {

// Far beyond float64's binades, and small enough that sums of exponents cannot overflow.
constexpr int kModestExponent = 1 << 12;

void Require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(std::string("malformed plan: ") + otherwise);
}

class Reader {
 public:
  explicit Reader(std::string_view text) : in_(std::string(text)) { in_.imbue(std::locale::classic()); }

  template <class... T>
  void operator()(T&... fields) {
    (Read(fields), ...);
  }
  bool AtEnd() { return (in_ >> std::ws).eof(); }

 private:
  template <class T>
    requires std::is_arithmetic_v<T>
  void Read(T& number) {
    Require(static_cast<bool>(in_ >> number), "a number is missing or out of range");
  }
  template <class T>
  void Read(std::vector<T>& items) {
    int length;
    Read(length);
    Require(length >= 0, "a length is negative");
    while (length-- > 0) Read(items.emplace_back());
  }
  void Read(RangeValue::Rule& rule) {
    int position;
    Read(position);
    Require(position >= 0 && position <= static_cast<int>(RangeValue::Rule::kSaturated), "a rule is unknown");
    rule = static_cast<RangeValue::Rule>(position);
  }
  void Read(Slot& x) { (*this)(x.channels, x.rows, x.columns); }
  void Read(Window& x) { (*this)(x.slot, x.offset, x.channel_stride, x.row_stride, x.rows, x.columns); }
  void Read(Transfer& x) { (*this)(x.buffer, x.value, x.windows); }
  void Read(Exponent::Term& x) { (*this)(x.variable, x.factor); }
  void Read(Exponent& x) { (*this)(x.constant, x.terms); }
  void Read(RangeValue& x) { (*this)(x.rule, x.peak, x.rms, x.operands, x.exponent, x.variable); }
  void Read(RangeVariable& x) { (*this)(x.preferred, x.is_cotangent); }
  void Read(Scalar& x) { (*this)(x.coefficient, x.exponent); }
  void Read(Phase& x) {
    (*this)(x.inputs, x.outputs, x.weights, x.operands, x.results, x.zeros, x.scalar_slot, x.scalars,
            x.peak_slot, x.watched, x.variables, x.end_value);
  }

  std::istringstream in_;
};

bool Within(int index, size_t size) { return index >= 0 && static_cast<size_t>(index) < size; }

void CheckExponent(const Plan& plan, const Exponent& exponent) {
  const auto modest = [](int number) { return number >= -kModestExponent && number <= kModestExponent; };
  Require(modest(exponent.constant), "an exponent is too large");
  for (const auto& term : exponent.terms) {
    Require(Within(term.variable, plan.variables.size()), "an exponent names no variable");
    Require(modest(term.factor), "an exponent is too large");
  }
}

void CheckTransfers(const Plan& plan, const std::vector<Transfer>& transfers) {
  std::vector<bool> taken(transfers.size());
  for (const Transfer& transfer : transfers) {
    Require(Within(transfer.buffer, taken.size()) && !taken[transfer.buffer],
            "buffers and transfers do not pair up");
    taken[transfer.buffer] = true;
    Require(Within(transfer.value, plan.values.size()), "a transfer names no value");
    for (const Window& window : transfer.windows) {
      Require(Within(window.slot, plan.slots.size()), "a window names no slot");
    }
    LayoutOf(plan, transfer);  // Throws unless each window fits its slot.
  }
}

// `filled` marks the slots that hold something, before the phase and then after it.
void CheckPhase(const Plan& plan, const Phase& phase, std::vector<bool>& filled) {
  std::vector<bool> written(filled.size());
  const auto write = [&](int slot) {
    Require(Within(slot, filled.size()), "a phase names no slot");
    Require(!written[slot], "a phase writes a slot twice");
    written[slot] = filled[slot] = true;
  };
  const auto read = [&](int slot) {
    Require(Within(slot, filled.size()) && filled[slot], "a phase reads a slot that nothing has written");
  };
  const auto holds = [&](int slot, size_t count) {
    return count == 0 || (slot >= 0 && plan.slots[slot].channels >= static_cast<int64_t>(count));
  };

  for (const auto* transfers : {&phase.weights, &phase.operands}) {
    CheckTransfers(plan, *transfers);
    for (const Transfer& transfer : *transfers) {
      for (const Window& window : transfer.windows) write(window.slot);
    }
  }
  std::ranges::for_each(phase.zeros, write);
  if (phase.scalar_slot != -1) write(phase.scalar_slot);
  Require(holds(phase.scalar_slot, phase.scalars.size()), "the scalars do not fit their slot");
  std::ranges::for_each(phase.inputs, read);
  std::ranges::for_each(phase.outputs, write);
  if (phase.peak_slot != -1) read(phase.peak_slot);
  Require(holds(phase.peak_slot, phase.watched.size()), "the peaks do not fit their slot");
  CheckTransfers(plan, phase.results);
  for (const Transfer& transfer : phase.results) {
    for (const Window& window : transfer.windows) read(window.slot);
  }

  for (const Scalar& scalar : phase.scalars) CheckExponent(plan, scalar.exponent);
  Require(Within(phase.end_value, plan.values.size() + 1), "a phase ends past the values");
  for (int value : phase.watched) Require(Within(value, plan.values.size()), "a phase watches no value");
  for (int variable : phase.variables) {
    Require(Within(variable, plan.variables.size()), "a phase chooses no variable");
  }
}

}  // namespace

Plan ParsePlan(std::string_view text) {
  Plan plan;
  Reader read(text);
  read(plan.slots, plan.values, plan.variables, plan.phases);
  Require(read.AtEnd(), "text follows its end");

  std::ranges::for_each(plan.slots, CheckSlot);
  for (size_t i = 0; i < plan.values.size(); ++i) {
    const RangeValue& value = plan.values[i];
    for (int operand : value.operands) Require(Within(operand, i), "a value precedes its operand");
    Require(value.variable == -1 || Within(value.variable, plan.variables.size()),
            "a value names no variable");
    Require(value.rms >= 0 && (value.peak >= 0 || value.rule == RangeValue::Rule::kPower),
            "a magnitude is negative");
    const bool rescales =
        value.rule == RangeValue::Rule::kRescaled || value.rule == RangeValue::Rule::kSaturated;
    Require(!rescales || value.operands.size() == 1, "a rescaled value needs one operand");
    CheckExponent(plan, value.exponent);
  }
  for (const RangeVariable& variable : plan.variables) CheckExponent(plan, variable.preferred);
  Require(plan.phases.size() == 1 || (plan.phases.size() == 2 && plan.phases[1].weights.empty()),
          "expected a forward phase and at most a backward one, which stages no weights");
  std::vector<bool> filled(plan.slots.size());
  for (const Phase& phase : plan.phases) CheckPhase(plan, phase, filled);
  return plan;
}

}  // namespace ane
