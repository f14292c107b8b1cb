// What was found out about programs, kept so that the cost is paid once on each system.
#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "proof/settings.h"

namespace ane::proof {

struct Verdict {
  std::string form;     // The name of the one that proved itself, or empty if none did.
  std::string reasons;  // Why the ones before it did not.
};

// Thread-safe, and safe to share between processes. If its files are lost or damaged, that costs only time.
class Verdicts {
 public:
  // They lie in `folder` of the cache. `system` names the chip and the OS build.
  Verdicts(const std::string& cache_dir, const char* folder, std::string system, const Reporter& reporter)
      : directory_(cache_dir), folder_(folder), system_(std::move(system)), reporter_(reporter) {}

  std::optional<Verdict> Find(const std::string& route, std::string_view mil);
  // One that is not lasting ends with the process.
  void Keep(const std::string& route, std::string_view mil, const Verdict& verdict, bool is_lasting = true);

  // Saves the text for a bug report, and returns a clause that says where.
  std::string SaveProgram(std::string_view mil);

 private:
  std::string HeaderOf(const std::string& route, std::string_view mil) const;
  std::filesystem::path PathOf(const std::string& header) const;
  bool Write(const std::filesystem::path& path, std::string_view bytes);

  const std::filesystem::path directory_;
  const std::string folder_, system_;
  const Reporter& reporter_;
  std::mutex mutex_;
  std::map<std::string, Verdict> unsaved_;  // By header.
};

}  // namespace ane::proof
