// usage: native_tests RECORDINGS [PREFIX...]
// Runs the tests whose names start with a prefix, or all. RECORDINGS is a folder that record.py has filled.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <map>

#include "check.h"
#include "recording.h"

namespace ane::test {
namespace {

std::map<std::string, void (*)()>& Tests() {
  static std::map<std::string, void (*)()> tests;
  return tests;
}

// Returns why the test failed, or nothing.
std::string Run(void (*body)()) {
  try {
    body();
    return "";
  } catch (const Failure& failure) {
    return failure.message;
  } catch (const std::exception& error) {
    return std::string("exception: ") + error.what();
  }
}

}  // namespace

bool Register(const char* name, void (*body)()) { return Tests().emplace(name, body).second; }

}  // namespace ane::test

int main(int argc, char** argv) {
  using namespace ane::test;
  if (argc < 2) return std::fputs("usage: native_tests RECORDINGS [PREFIX...]\n", stderr), 2;
  LoadRecordings(argv[1]);
  int ran = 0, failed = 0;
  for (const auto& test : Tests()) {
    const auto selects = [&](const char* prefix) { return test.first.starts_with(prefix); };
    if (argc > 2 && std::none_of(argv + 2, argv + argc, selects)) continue;
    const auto start = std::chrono::steady_clock::now();
    const std::string failure = Run(test.second);
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    std::printf("%s %s (%.1f s) %s\n", failure.empty() ? "ok    " : "FAILED", test.first.c_str(),
                spent.count(), failure.c_str());
    std::fflush(stdout);
    ++ran;
    failed += !failure.empty();
  }
  return ran == 0 || failed > 0;
}
