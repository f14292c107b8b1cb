// Just enough of a test framework to need no library on any target.
#pragma once

#include <stdexcept>
#include <string>

namespace ane::test {

bool Register(const char* name, void (*body)());

// Not a std::exception, so that a test which expects errors cannot swallow it.
struct Failure {
  std::string message;
};

}  // namespace ane::test

#define TEST(name)                                                   \
  void name();                                                       \
  const bool name##_registered = ::ane::test::Register(#name, name); \
  void name()

// `context` is a string, and is evaluated only on failure.
#define CHECK(condition, context)                                                                            \
  ((condition) ? void()                                                                                      \
               : throw ::ane::test::Failure{__FILE__ ":" + std::to_string(__LINE__) + ": " #condition ": " + \
                                            (context)})
