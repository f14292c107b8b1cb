// Structs that travel as text with a custom call, so that an executable describes itself.
//
// A record lists its fields once, with ANE_FIELDS. Its writer, its reader, its Python class and the
// fingerprint of its format all follow from that list. The text is a heading, and then numbers: the fields in
// order. A vector, an optional or a string is its length and its items, and a variant is the index of its
// alternative and that alternative.
#pragma once

#include <cstdint>
#include <limits>
#include <locale>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <variant>
#include <vector>

#define ANE_FIELDS(...)                                         \
  static constexpr std::string_view kFieldNames = #__VA_ARGS__; \
  auto Fields() { return std::tie(__VA_ARGS__); }               \
  auto Fields() const { return std::tie(__VA_ARGS__); }         \
  void FailsToCompileIfAFieldIsNotListed() { [[maybe_unused]] auto& [__VA_ARGS__] = *this; }

#define ANE_NO_FIELDS                                 \
  static constexpr std::string_view kFieldNames = ""; \
  std::tuple<> Fields() const { return {}; }

namespace ane::record {

// Raise it when a field changes its meaning. Any change of names or types changes the fingerprint by itself.
inline constexpr int kVersion = 3;

template <class T>
concept Record = requires {
  T::kFieldNames;
};
template <class T>
concept Vector = std::is_same_v<T, std::vector<typename T::value_type>>;
template <class T>
concept Optional = std::is_same_v<T, std::optional<typename T::value_type>>;
template <class T>
concept Variant = requires {
  std::variant_size<T>::value;
};
template <class T>
concept String = std::is_same_v<T, std::string>;

template <Record T, class Visit>
void ForEachField(T& record, Visit visit) {
  std::apply([&](auto&... fields) { (visit(fields), ...); }, record.Fields());
}

// Calls `visit` with a default value of each alternative, and its index.
template <Variant T, class Visit, size_t index = 0>
void ForEachAlternative(Visit visit) {
  visit(std::variant_alternative_t<index, T>{}, index);
  if constexpr (index + 1 < std::variant_size_v<T>) ForEachAlternative<T, Visit, index + 1>(visit);
}

template <class T>
std::string Schema() {
  if constexpr (Record<T>) {
    std::string schema = "{" + std::string(T::kFieldNames);
    T example{};
    ForEachField(example, [&]<class Field>(const Field&) { schema += " " + Schema<Field>(); });
    return schema + "}";
  } else if constexpr (Vector<T>) {
    return "[" + Schema<typename T::value_type>() + "]";
  } else if constexpr (String<T>) {
    return "s";
  } else if constexpr (Optional<T>) {
    return Schema<typename T::value_type>() + "?";
  } else if constexpr (Variant<T>) {
    std::string schema = "(";
    ForEachAlternative<T>([&](auto example, size_t) { schema += Schema<decltype(example)>(); });
    return schema + ")";
  } else {
    return (std::is_floating_point_v<T> ? "f" : "i") + std::to_string(sizeof(T));
  }
}

template <Record T>
const std::string& Heading() {
  static const std::string heading = [] {
    uint32_t fingerprint = 2166136261;  // FNV-1a, which is the same on every platform.
    for (unsigned char c : Schema<T>()) fingerprint = (fingerprint ^ c) * 16777619;
    return "jax_ane/" + std::to_string(kVersion) + "/" + std::to_string(fingerprint) + "\n";
  }();
  return heading;
}

inline void Require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(std::string("malformed plan: ") + otherwise);
}

template <class T>
void Write(std::ostream& out, const T& x) {
  if constexpr (Record<T>) {
    ForEachField(x, [&](const auto& field) { Write(out, field); });
  } else if constexpr (Vector<T>) {
    Write(out, x.size());
    for (const auto& item : x) Write(out, item);
  } else if constexpr (String<T>) {
    out << x.size() << ' ' << x;
  } else if constexpr (Optional<T>) {
    Write(out, x.has_value());
    if (x) Write(out, *x);
  } else if constexpr (Variant<T>) {
    Write(out, x.index());
    std::visit([&](const auto& alternative) { Write(out, alternative); }, x);
  } else {
    out << x << ' ';
  }
}

template <class T>
void Read(std::istream& in, T& x) {
  if constexpr (Record<T>) {
    ForEachField(x, [&](auto& field) { Read(in, field); });
  } else if constexpr (Vector<T>) {
    int length;
    Read(in, length);
    Require(length >= 0, "a length is negative");
    while (length-- > 0) Read(in, x.emplace_back());
  } else if constexpr (String<T>) {
    int length;
    Read(in, length);
    Require(in.get() == ' ' && length >= 0, "a length is negative");
    for (char c; length-- > 0; x += c) Require(static_cast<bool>(in.get(c)), "a text is cut short");
  } else if constexpr (Optional<T>) {
    bool has_value;
    Read(in, has_value);
    if (has_value) Read(in, x.emplace());
  } else if constexpr (Variant<T>) {
    size_t chosen;
    Read(in, chosen);
    Require(chosen < std::variant_size_v<T>, "a choice is unknown");
    ForEachAlternative<T>([&](auto alternative, size_t index) {
      if (index != chosen) return;
      Read(in, alternative);
      x = alternative;
    });
  } else {
    Require(static_cast<bool>(in >> x), "a number is missing or out of range");
  }
}

template <Record T>
std::string Encode(const T& record) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out.precision(std::numeric_limits<double>::max_digits10);
  out << Heading<T>();
  Write(out, record);
  return out.str();
}

// Throws std::invalid_argument unless the text is one whole record in this release's format.
template <Record T>
T Decode(std::string_view text) {
  if (!text.starts_with(Heading<T>())) {
    throw std::invalid_argument(
        "this executable was compiled by another release of jax_ane; trace and compile its function again");
  }
  std::istringstream in(std::string(text.substr(Heading<T>().size())));
  in.imbue(std::locale::classic());
  T record{};
  Read(in, record);
  Require((in >> std::ws).eof(), "text follows its end");
  return record;
}

}  // namespace ane::record
