// The directories from which Apple's compilers read a program.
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

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  FileLock lock_;
};

// A new directory in `parent` that nobody else uses, deleted at the end.
class PrivateDirectory {
 public:
  explicit PrivateDirectory(const std::string& parent);
  ~PrivateDirectory();
  PrivateDirectory(const PrivateDirectory&) = delete;
  PrivateDirectory& operator=(const PrivateDirectory&) = delete;

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

// Replaces the contents of `directory` with `model.mil`, whose path it returns, and, if there are blobs,
// `weights/weight.bin`.
std::filesystem::path WriteProgram(const std::filesystem::path& directory, const ProgramSource& source);

}  // namespace ane::apple
