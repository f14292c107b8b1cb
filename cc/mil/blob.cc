#include "mil/blob.h"

#include <bit>
#include <cstring>

#include "base/buffer.h"

namespace ane::mil {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kAlignment = 64;
constexpr uint32_t kVersion = 2;
constexpr uint32_t kSentinel = 0xDEADBEEF;

struct Header {
  uint32_t count, version;
  uint8_t zeros[56] = {};
};

struct Record {
  uint32_t sentinel, type_code;
  uint64_t payload_bytes, payload_offset;  // The offset is absolute.
  uint8_t zeros[40] = {};
};

static_assert(sizeof(Header) == kAlignment && sizeof(Record) == kAlignment);

uint32_t TypeCode(DType dtype) {
  constexpr DType kByCode[] = {DType::kFp16, DType::kFp32, DType::kUInt8, DType::kInt8};
  for (uint32_t i = 0; i < std::size(kByCode); ++i) {
    if (kByCode[i] == dtype) return i + 1;
  }
  throw Error("a blob cannot hold " + std::string(NameOf(dtype)) + " values");
}

uint64_t PayloadBytes(const Type& type) {
  CheckShape(type.shape);
  return NumElements(type.shape) * SizeBytes(type.dtype);
}

}  // namespace

Literal BlobWriter::Add(const Type& type, std::string_view payload) {
  if (payload.size() != PayloadBytes(type)) {
    throw Error(ToString(type) + " cannot hold " + std::to_string(payload.size()) + " bytes");
  }
  const uint64_t offset = file_.empty() ? sizeof(Header) : RoundUp(file_.size(), kAlignment);
  const Record record{kSentinel, TypeCode(type.dtype), payload.size(), offset + sizeof(Record)};
  file_.resize(offset + sizeof(Record));
  file_.append(payload);
  const Header header{++count_, kVersion};
  std::memcpy(file_.data(), &header, sizeof header);
  std::memcpy(file_.data() + offset, &record, sizeof record);
  return {type, BlobRef{std::string(kBlobPath), offset}};
}

std::string_view ReadBlob(std::string_view file, uint64_t offset, const Type& type) {
  const auto fail = [&](const std::string& problem) {
    return Error("the blob at offset " + std::to_string(offset) + " " + problem);
  };
  const std::string outside = "lies outside the blob file of " + std::to_string(file.size()) + " bytes";
  if (offset < sizeof(Header) || offset % kAlignment != 0) throw fail("is not at a positive multiple of 64");
  if (offset > file.size() || file.size() - offset < sizeof(Record)) throw fail(outside);
  Header header;
  Record record;
  std::memcpy(&header, file.data(), sizeof header);
  std::memcpy(&record, file.data() + offset, sizeof record);
  if (header.version != kVersion)
    throw fail("is in a file of version " + std::to_string(header.version) + ", not 2");
  if (record.sentinel != kSentinel) throw fail("does not start with 0xDEADBEEF");
  if (record.type_code != TypeCode(type.dtype) || record.payload_bytes != PayloadBytes(type)) {
    throw fail("does not hold a " + ToString(type));
  }
  if (record.payload_offset < offset + sizeof(Record) || record.payload_offset % kAlignment != 0) {
    throw fail("has the payload offset " + std::to_string(record.payload_offset) +
               ", which must be absolute, past the record and a multiple of 64");
  }
  if (record.payload_offset > file.size() || file.size() - record.payload_offset < record.payload_bytes) {
    throw fail(outside);
  }
  return file.substr(record.payload_offset, record.payload_bytes);
}

}  // namespace ane::mil
