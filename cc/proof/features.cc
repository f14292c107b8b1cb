#include "proof/features.h"

#include <algorithm>
#include <stdexcept>
#include <utility>
#include <vector>

#include "proof/operations.h"
#include "proof/patterns.h"
#include "proof/remedies.h"
#include "proof/witnesses.h"

namespace ane::proof {
namespace {

using mil::Program;
using Step = DeviceError::Step;

constexpr char kAsWritten[] = "separate inputs", kBetweenRemedies[] = ", ";
// The most that the in-memory route has been seen to take. One is left for the zeros of later remedies.
constexpr int64_t kMaxInputs = 30, kMaxPieceInputs = kMaxInputs - 1;
// C28 has no threshold. This is the longest chunk of keys that anyone reports to have run.
constexpr int64_t kMaxWholeSoftmax = 2048;

using Witness = decltype(Feature::witness);
using Avoid = decltype(Feature::avoid);

template <class... Arguments>
Witness Fixed(Program (*make)(Arguments...), std::decay_t<Arguments>... arguments) {
  return [=](const Program&) { return make(arguments...); };
}

// A witness as long as the longest rows that match.
Witness AsLongAs(Match match, Program (*make)(int64_t)) {
  return [=](const Program& program) {
    int64_t length = kMaxKeys + 1;
    for (const mil::Operation& operation : program.operations) {
      if (match(program, operation)) length = std::max<int64_t>(length, operation.type.columns());
    }
    return make((length + kRowMultiple - 1) / kRowMultiple * kRowMultiple);  // C14
  };
}

Avoid OnAnyChip(Form (*form)(const Program&)) {
  return [form](const Program& program, const Chip&) { return form(program); };
}

Avoid Cutting(Cuts cuts) {
  return [cuts](const Program& program, const Chip&) { return Split(program, cuts); };
}

auto Having(Match match) {
  return [match](const Program& program) { return Count(program, match) > 0; };
}

// A feature of single operations, which are replaced one by one.
Feature Replaced(std::string name, std::string remedy, Match match, Witness witness,
                 Rewriter::Replacement replacement, std::optional<Step> suspected_at = std::nullopt) {
  const auto avoid = [=](const Program& program, const Chip&) {
    return Rewriter::Rewrite(program, {.match = match, .replacement = replacement});
  };
  return {std::move(name), std::move(remedy), Having(match), std::move(witness), avoid, suspected_at};
}

Feature Replaced(const std::string& kind, Rewriter::Replacement replacement) {
  return Replaced("`" + kind + "`", "no " + kind, OfKind(kind), Fixed(witness::Operation, kind), replacement);
}

Feature Irreplaceable(const std::string& kind) {
  return {"`" + kind + "`", "",  Having(OfKind(kind)), Fixed(witness::Operation, kind), nullptr,
          std::nullopt,     true};
}

std::vector<Feature> MakeFeatures() {
  const auto always = [](const Program&) { return true; };
  const Match long_rows = [](const Program& program, const mil::Operation& operation) {
    return GivesLongScores(program, operation) || SoftmaxOver(kMaxKeys)(program, operation);
  };
  return {
      Replaced("comparisons", "no comparisons", HandlesBooleans, Fixed(witness::Comparisons),
               WithoutBooleans),
      Replaced("`select`", "no select", OfKind("select"), Fixed(witness::Select), SelectByExtremes,
               Step::kEvaluate),
      Replaced("rsqrt", InverseRootByDividing),
      Replaced("sqrt", RootByPower),
      Replaced("`pow`", "no pow", IsInverseRootPower, Fixed(witness::Operation, "pow"),
               InverseRootByDividing),
      Replaced("`softmax`", "no softmax", OfKind("softmax"), Fixed(witness::Softmax, 32), SoftmaxInSteps),
      Replaced("long softmax rows", "no long softmax", SoftmaxOver(kMaxKeys),
               AsLongAs(SoftmaxOver(kMaxKeys), witness::Softmax), SoftmaxInSteps, Step::kEvaluate),
      {"attention over many keys", "split attention", HasLongAttention,
       AsLongAs(long_rows, witness::Attention), OnAnyChip(WithSplitAttention), Step::kCompile},
      {"streamed attention", "a cut in each attention", HasStreamedAttention,
       Fixed(witness::StreamedAttention), Cutting({.ends_piece = GivesAttentionWeights}), Step::kCompile},
      Replaced("reduce_mean", MeanBySumming),
      Replaced("reduce_min", ByOppositeExtreme),
      Replaced("reduce_max", ByOppositeExtreme),
      Replaced("minimum", ByOppositeExtreme),
      Replaced("maximum", ByOppositeExtreme),
      Replaced("sub", SubtractByAdding),
      Replaced("tile", TileByAdding),
      Replaced("constant numerators", "tensor numerators", DividesAConstant,
               Fixed(witness::ConstantNumerator), WithTensorNumerator),
      Replaced("`mul` broadcast along N", "equal batches", MultipliesAcrossBatch,
               Fixed(witness::ProductAcrossBatch), WithEqualBatches),
      Replaced("narrow matrices", "wide matrices", IsNarrowProduct, Fixed(witness::NarrowProducts),
               WithWideMatrices, Step::kCompile),

      {"a large program", "large pieces", always, nullptr, Cutting({.pieces = 2, .host_joins = true})},
      {"any but a small program", "small pieces", always, nullptr,
       Cutting({.pieces = 8, .host_joins = true})},
      {"`concat`", "no concat", Having(OfKind("concat")), Fixed(witness::Operation, "concat"),
       Cutting({.host_joins = true})},
      {"many inputs", "pieces of at most 30 inputs",
       [](const Program& program) { return Count(program, OfKind("")) > kMaxInputs; }, nullptr,
       Cutting({.max_inputs = kMaxPieceInputs})},

      // Every piece has inputs and outputs of its own, so these come after the cuts.
      Replaced("transposes of inputs", "copies before transposes", TransposesAnInput,
               Fixed(witness::TransposedInput), WithCopiedOperand, Step::kCompile),
      {"two products of one value", "a copy for each product", HasSharedFactor, Fixed(witness::SharedFactor),
       OnAnyChip(WithOwnFactors), Step::kCompile},
      {"narrow inputs and outputs", "wide inputs and outputs", HasNarrowPort, Fixed(witness::NarrowPorts),
       OnAnyChip(WithWidePorts), Step::kEvaluate},
      {"outputs that operations read", "copied outputs", HasReadOutput, Fixed(witness::ReadOutput),
       WithCopiedOutputs, Step::kEvaluate},
      Replaced(
          "`identity`", "no identity", OfKind("identity"),
          [](const Program& program) { return witness::Identity(program.outputs.size() == 1); },
          IdentityByAdding),

      {"several inputs or outputs", "one packed input", HasSeveralPorts, Fixed(witness::SeveralPorts, true),
       Packed, std::nullopt, true},
      {"surfaces of unequal size", "equal surfaces", HasSeveralPorts, Fixed(witness::SeveralPorts, false),
       OnAnyChip(WithEqualSurfaces), std::nullopt, true},
      // The canary is its witness.
      {"the 1.3 dialect", "the 1.0 dialect", always, nullptr,
       [](const Program& program, const Chip&) { return Whole(mil::Code(program, mil::Dialect::k1_0)); }},

      Irreplaceable("matmul"),
      Irreplaceable("transpose"),
      Irreplaceable("reduce_sum"),
      Irreplaceable("real_div"),
      Irreplaceable("exp"),
      Irreplaceable("log"),
  };
}

const Feature* WithRemedy(std::string_view remedy) {
  const auto found = std::ranges::find(Features(), remedy, &Feature::remedy);
  return remedy.empty() || found == Features().end() ? nullptr : &*found;
}

}  // namespace

std::span<const Feature> Features() {
  static const auto* const features = new std::vector<Feature>(MakeFeatures());
  return *features;
}

Style StyleOf(std::initializer_list<std::string_view> remedies) {
  Style style;
  for (std::string_view remedy : remedies) style.insert(WithRemedy(remedy));
  if (style.contains(nullptr)) throw std::logic_error("a remedy is unknown");
  return style;
}

std::string NameOf(const Style& style) {
  std::string name;
  for (const Feature* feature : style) name += (name.empty() ? "" : kBetweenRemedies) + feature->remedy;
  return name.empty() ? kAsWritten : name;
}

std::optional<Style> StyleNamed(std::string_view name) {
  const std::string list = kBetweenRemedies + std::string(name) + kBetweenRemedies;
  Style style;
  for (const Feature& feature : Features()) {
    if (feature.avoid && list.find(kBetweenRemedies + feature.remedy + kBetweenRemedies) != list.npos)
      style.insert(&feature);
  }
  return NameOf(style) == name ? std::optional(style) : std::nullopt;
}

const Program* Draft::Find(const Feature& feature) const {
  for (const auto& step : form.steps) {
    const auto* run = std::get_if<Form::Run>(&step);
    if (run && feature.is_in(run->code.program())) return &run->code.program();
  }
  return nullptr;
}

Draft Restyle(const mil::Code& code, const Style& style, const Chip& chip) {
  Draft draft{{}, Whole(code)};
  for (const Feature* feature : style) {
    if (!feature->avoid || !draft.Find(*feature)) continue;
    draft.style.insert(feature);
    draft.form = Refine(std::move(draft.form), [&](const Program& program) {
      return feature->is_in(program) ? std::optional(feature->avoid(program, chip)) : std::nullopt;
    });
  }
  return draft;
}

Style Presumed(const Chip& chip) {
  Style style = StyleOf({"pieces of at most 30 inputs"});
  if (chip.copies_outputs) style.merge(StyleOf({"copied outputs"}));
  return style;
}

mil::Code WithPrecedent(const Program& program, const Chip& chip) {
  const auto code_of = [](const Form& form) { return std::get<Form::Run>(form.steps.front()).code; };
  const Match is_long = SoftmaxOver(kMaxWholeSoftmax);
  mil::Code code(program);
  if (Count(code.program(), is_long) > 0) {
    code = code_of(Rewriter::Rewrite(code.program(), {.match = is_long, .replacement = SoftmaxInSteps}));
  }
  if (chip.copies_outputs && HasReadOutput(code.program()))
    code = code_of(WithCopiedOutputs(code.program(), chip));
  return code;
}

}  // namespace ane::proof
