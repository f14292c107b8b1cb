// The file that holds a program's large constants, in the format of coremltools' MILBlob.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "mil/ir.h"

namespace ane::mil {

// A program has at most one blob file (C16).
inline constexpr std::string_view kBlobPath = "@model_path/weights/weight.bin";

class BlobWriter {
 public:
  // Appends dense row-major values, and returns the literal that refers to them.
  Literal Add(const Type& type, std::string_view payload);
  // Empty until a blob is added.
  const std::string& file() const { return file_; }

 private:
  std::string file_;
  uint32_t count_ = 0;
};

// The payload, inside `file`, of the record at `offset`. Throws an Error unless it holds a tensor of type
// `type`.
std::string_view ReadBlob(std::string_view file, uint64_t offset, const Type& type);

}  // namespace ane::mil
