// The directory from which Apple's compiler reads a program.
#pragma once

#include <filesystem>
#include <string>

#include "device/device.h"

namespace ane::apple {

// Excludes other threads and processes while it lives, and leaves no file behind.
class FileLock {
 public:
  explicit FileLock(std::filesystem::path path);
  ~FileLock();
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;

 private:
  bool TryLock();

  std::filesystem::path path_;
  int descriptor_ = -1;
};

// Sole use of `parent`/`name`, which every process that runs the same program shares. Whatever the directory
// holds is deleted at the end. Failures are std::runtime_error.
class StagingDirectory {
 public:
  StagingDirectory(const std::string& parent, const std::string& name);
  ~StagingDirectory();

  // Replaces the contents with `model.mil` and, if there are blobs, `weights/weight.bin`.
  void Write(const ProgramSource& source) const;

 private:
  std::filesystem::path path_;
  FileLock lock_;
};

}  // namespace ane::apple
