#include "mil/parser.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <locale>
#include <span>
#include <sstream>
#include <tuple>
#include <unordered_map>
#include <unordered_set>

#include "mil/printer.h"

namespace ane::mil {
namespace {

// Far above anything that the engine compiles (C22).
constexpr size_t kMaxTextBytes = size_t{64} << 20;
constexpr size_t kMaxOperations = 200'000;
constexpr size_t kMaxWordBytes = 1024;
constexpr size_t kMaxResults = 1024;

bool IsWordCharacter(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' || c == '.' ||
         c == '+' || c == '-';
}

// Short and printable, whatever the text holds.
std::string Quoted(std::string_view token) {
  if (token.empty()) return "the end of the text";
  std::string text = "'";
  for (char c : token.substr(0, 40)) text += c >= ' ' && c <= '~' ? c : '?';
  return text + (token.size() > 40 ? "...'" : "'");
}

template <class Integer>
std::optional<Integer> ToInteger(std::string_view text, int base = 10) {
  Integer value;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

// Decimal or hexadecimal. strtod would follow the user's locale, and Apple's from_chars has no floating
// point.
std::optional<double> ToDouble(std::string_view text) {
  if (const auto integer = ToInteger<int64_t>(text); integer && *integer != 0) return *integer;
  const bool negative = text.starts_with('-');
  const std::string_view magnitude = text.substr(negative);
  if (magnitude.starts_with("0x")) {
    const size_t p = magnitude.find('p');
    if (p == magnitude.npos) return std::nullopt;
    std::string digits(magnitude.substr(2, p - 2));
    const size_t point = std::min(digits.find('.'), digits.size());
    digits.erase(point, 1);
    const auto mantissa = ToInteger<uint64_t>(digits, 16);
    const auto exponent = ToInteger<int16_t>(magnitude.substr(p + 1 + magnitude.substr(p).starts_with("p+")));
    if (!mantissa || !exponent) return std::nullopt;
    const int shift = *exponent - 4 * static_cast<int>(digits.size() - point);
    return std::ldexp(static_cast<double>(*mantissa), shift) * (negative ? -1 : 1);
  }
  std::istringstream stream{std::string(text)};
  stream.imbue(std::locale::classic());
  double value;
  return stream >> value && stream.eof() ? std::optional(value) : std::nullopt;
}

// Recursive descent. Only nested lists recurse, and no deeper than a shape's rank.
class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text) {}

  Program Run() {
    try {
      if (rest_.starts_with("\xEF\xBB\xBF")) rest_.remove_prefix(3);
      Advance();
      ParseProgram();
    } catch (const Error& error) {
      throw Error("line " + std::to_string(line_) + ": " + error.what());
    }
    NameInlineConstants();
    return std::move(program_);
  }

 private:
  // Moves to the next token: a word or number, a quoted string, `->` or any one character.
  std::string_view Advance() {
    const std::string_view previous = token_;
    line_ = token_line_;
    for (; !rest_.empty() && std::string_view(" \t\r\n").find(rest_[0]) != rest_.npos;
         rest_.remove_prefix(1)) {
      token_line_ += rest_[0] == '\n';
    }
    size_t size = rest_.empty() ? 0 : 1;
    if (rest_.starts_with("->")) {
      size = 2;
    } else if (rest_.starts_with('"')) {
      while (size < rest_.size() && rest_[size] != '"' && rest_[size] != '\n')
        size += rest_[size] == '\\' ? 2 : 1;
      if (size >= rest_.size() || rest_[size] != '"') FailAtToken("a string is not closed");
      ++size;
    } else if (size && IsWordCharacter(rest_[0])) {
      while (size < rest_.size() && IsWordCharacter(rest_[size])) ++size;
      if (size > kMaxWordBytes)
        FailAtToken("a word is longer than " + std::to_string(kMaxWordBytes) + " bytes");
    }
    token_ = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return previous;
  }

  [[noreturn]] void FailAtToken(const std::string& message) {
    line_ = token_line_;
    throw Error(message);
  }

  [[noreturn]] void Expected(std::string_view what) {
    FailAtToken("expected " + std::string(what) + ", found " + Quoted(token_));
  }

  bool Accept(std::string_view token) {
    if (token_ != token) return false;
    Advance();
    return true;
  }

  void Expect(std::string_view token) {
    if (!Accept(token)) Expected(Quoted(token));
  }

  template <class Item>
  void List(std::string_view open, std::string_view close, Item item) {
    Expect(open);
    if (Accept(close)) return;
    do {
      item();
    } while (Accept(","));
    Expect(close);
  }

  std::string Identifier() {
    if (!IsIdentifier(token_)) Expected("a name");
    return std::string(Advance());
  }

  std::string String() {
    if (!token_.starts_with('"')) Expected("a string");
    const std::string_view quoted = Advance();
    std::string text;
    for (size_t i = 1; i + 1 < quoted.size(); ++i) text += quoted[i] == '\\' ? quoted[++i] : quoted[i];
    return text;
  }

  bool AtType() const { return token_ == "tensor" || DTypeNamed(token_); }

  Type ParseType() {
    const bool tensor = Accept("tensor");
    if (tensor) Expect("<");
    const std::optional<DType> dtype = DTypeNamed(token_);
    if (!dtype) Expected("a type");
    Advance();
    Type type{*dtype, {}};
    if (tensor) {
      Expect(",");
      List("[", "]", [&] {
        const std::optional<int64_t> size = ToInteger<int64_t>(token_);
        if (!size) Expected("the length of an axis");
        Advance();
        type.shape.push_back(*size);
        CheckShape(type.shape);
      });
      Expect(">");
    }
    return type;
  }

  void ParseNumbers(DType dtype, std::span<const int64_t> shape, std::vector<double>& values) {
    if (!shape.empty()) {
      int64_t count = 0;
      List("[", "]", [&] {
        ParseNumbers(dtype, shape.subspan(1), values);
        ++count;
      });
      if (count != shape[0]) {
        throw Error("expected a list of " + std::to_string(shape[0]) + ", found one of " +
                    std::to_string(count));
      }
    } else if (dtype == DType::kBool) {
      if (token_ != "true" && token_ != "false") Expected("true or false");
      values.push_back(Advance() == "true");
    } else {
      const std::optional<double> value = ToDouble(token_);
      if (!value) Expected("a number");
      Advance();
      values.push_back(*value);
    }
  }

  BlobRef ParseBlobRef() {
    std::optional<std::string> path;
    std::optional<uint64_t> offset;
    List("(", ")", [&] {
      const std::string key = Identifier();
      Expect("=");
      const Literal value = ParseLiteral(/*allow_blob=*/false);
      if (key == "path" && !path && value.type == Type{DType::kString, {}}) {
        path = std::get<std::string>(value.data);
      } else if (key == "offset" && !offset && value.type == Type{DType::kUInt64, {}}) {
        offset = static_cast<uint64_t>(std::get<std::vector<double>>(value.data)[0]);
      } else {
        throw Error("BLOBFILE takes a string `path` and a uint64 `offset`");
      }
    });
    if (!path || !offset) throw Error("BLOBFILE needs a `path` and an `offset`");
    return {*path, *offset};
  }

  Literal ParseLiteral(bool allow_blob = true) {
    Literal literal{ParseType(), {}};
    Expect("(");
    if (literal.type.dtype == DType::kString) {
      if (!literal.type.shape.empty()) throw Error("tensors of strings are not supported");
      literal.data = String();
    } else if (allow_blob && Accept("BLOBFILE")) {
      literal.data = ParseBlobRef();
    } else {
      std::vector<double> values;
      ParseNumbers(literal.type.dtype, literal.type.shape, values);
      literal = Literal::Numbers(literal.type, std::move(values));
    }
    Expect(")");
    return literal;
  }

  ValueId Define(Operation operation) {
    if (program_.operations.size() == kMaxOperations) {
      throw Error("the program has more than " + std::to_string(kMaxOperations) + " operations");
    }
    const ValueId id = program_.operations.size();
    if (!operation.name.empty() && !values_.emplace(operation.name, id).second) {
      throw Error(Quoted(operation.name) + " is defined twice");
    }
    program_.operations.push_back(std::move(operation));
    return id;
  }

  ValueId Reference() {
    const std::string name = Identifier();
    const auto found = values_.find(name);
    if (found == values_.end()) throw Error(Quoted(name) + " is not defined");
    return found->second;
  }

  ValueId Argument() {
    if (!AtType()) return Reference();
    const Literal literal = ParseLiteral();
    return Define({"const", "", literal.type, {}, {{"val", literal}}, line_});
  }

  void ParseOperation() {
    Operation operation;
    operation.line = token_line_;
    std::vector<std::pair<Type, std::string>> results;
    do {
      if (results.size() == kMaxResults)
        throw Error("an operation has more than " + std::to_string(kMaxResults) + " results");
      Type type = ParseType();
      results.emplace_back(std::move(type), Identifier());
    } while (Accept(","));
    Expect("=");
    operation.kind = Identifier();
    List("(", ")", [&] {
      const auto [entry, added] = operation.arguments.try_emplace(Identifier());
      if (!added) throw Error("the argument " + Quoted(entry->first) + " is given twice");
      Expect("=");
      std::vector<ValueId>& values = entry->second;
      if (token_ == "(") {
        List("(", ")", [&] { values.push_back(Argument()); });
      } else {
        values.push_back(Argument());
      }
    });
    if (token_ == "[") {
      List("[", "]", [&] {
        const std::string name = Identifier();
        Expect("=");
        if (!operation.attributes.emplace(name, ParseLiteral()).second) {
          throw Error("the attribute " + Quoted(name) + " is given twice");
        }
      });
      operation.attributes.erase("name");
    }
    Expect(";");
    std::tie(operation.type, operation.name) = results[0];
    const int line = operation.line;
    const ValueId first = Define(std::move(operation));
    // The emulator knows no operation of several results, but a device may be given the text.
    for (const auto& [type, name] : std::span(results).subspan(1))
      Define({"a further result", name, type, {{"of", {first}}}, {}, line});
  }

  void SkipBuildInfo() {
    Expect("buildInfo");
    Expect("=");
    Expect("dict");
    List("<", ">", [&] { ParseType(); });
    Expect("(");
    List("{", "}", [&] { List("{", "}", [&] { String(); }); });
    Expect(")");
  }

  void ParseProgram() {
    Expect("program");
    Expect("(");
    if (!Accept("1.3") && !Accept("1.0")) Expected("version 1.3 or 1.0");
    Expect(")");
    if (token_ == "[") List("[", "]", [&] { SkipBuildInfo(); });
    for (std::string_view token : {"{", "func", "main", "<"}) Expect(token);
    Identifier();
    Expect(">");
    List("(", ")", [&] {
      Type type = ParseType();
      std::string name = Identifier();
      Define({"", std::move(name), std::move(type), {}, {}, line_});
    });
    Expect("{");
    while (!Accept("}")) ParseOperation();
    Expect("->");
    std::unordered_set<ValueId> outputs;
    List("(", ")", [&] {
      const ValueId id = Reference();
      if (!outputs.insert(id).second)
        throw Error(Quoted(program_.operations[id].name) + " is an output twice");
      program_.outputs.push_back(id);
    });
    if (outputs.empty()) throw Error("a program needs at least one output");
    Expect(";");
    Expect("}");
    if (!token_.empty()) Expected("the end of the text");
  }

  // Last, when every name that the text uses is known.
  void NameInlineConstants() {
    size_t serial = 0;
    for (Operation& operation : program_.operations) {
      while (operation.name.empty()) {
        const std::string name = "inline" + std::to_string(serial++);
        if (!values_.contains(name)) operation.name = name;
      }
    }
  }

  std::string_view rest_, token_;
  int token_line_ = 1;  // Of `token_`.
  int line_ = 1;        // Of the token before it.
  Program program_;
  std::unordered_map<std::string, ValueId> values_;
};

}  // namespace

Program Parse(std::string_view text) {
  if (text.size() > kMaxTextBytes)
    throw Error("the text is longer than 64 MiB; keep large constants in a blob file");
  return Parser(text).Run();
}

}  // namespace ane::mil
