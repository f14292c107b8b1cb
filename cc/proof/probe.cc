#include "proof/probe.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <limits>
#include <utility>

#include "mil/blob.h"
#include "proof/form.h"

namespace ane::proof {
namespace {

using Access = Surface::Access;

// Relative L2 errors. Hardware differs in the last bits of each operation, and a single value has no
// neighbours with which to average them out.
constexpr double kTolerance = 1e-2, kPeakTolerance = 5e-2;
// A wrong program fails every probe. A right one may fail one, where a comparison falls the other way.
constexpr int kSeeds = 3;
// An output that moves far when the last bits of the inputs do is allowed this multiple of that movement.
constexpr double kSensitivityMargin = 3;
constexpr int kJitterRuns = 3, kJitterUlps = 2;
constexpr int kUnwritten = 0x7E;  // Two of these bytes are a NaN, which the engine never produces.
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// SplitMix64. The standard library's distributions differ between systems.
uint64_t Mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

void FillBytes(std::span<char> bytes, uint64_t seed) {
  uint64_t counter = Mix(seed);
  for (char& byte : bytes) byte = static_cast<char>(Mix(counter++));
}

// Equal values stay equal, so that a maximum still matches its element. Zeros and powers of two stay as they
// are, since padding, masks and multipliers are exact on any device.
void Jitter(std::span<Half> values, int seed) {
  for (Half& value : values) {
    const int size = value & 0x7fff;
    if ((size & 0x3ff) == 0 || size < 0x400 || size > 0x7bff - kJitterUlps) continue;
    value += static_cast<int>(Mix(size + (seed << 16)) % (2 * kJitterUlps + 1)) - kJitterUlps;
  }
}

void ReadRow(const SurfaceLock& surface, const mil::Type& type, size_t row, std::vector<float>& to) {
  const void* from = surface.data<char>() + row * StrideBytes(type);
  if (type.dtype == mil::DType::kFp16)
    return HalfToFloat(static_cast<const Half*>(from), to.data(), to.size());
  std::copy_n(static_cast<const int8_t*>(from), to.size(), to.begin());
}

std::string Rounded(double number) {
  char text[32];
  std::snprintf(text, sizeof text, "%.2g", number);
  return text;
}

}  // namespace

void FillRandom(std::span<Half> values, uint64_t seed, float mean, float deviation) {
  constexpr int kBits = 10, kMask = (1 << kBits) - 1;
  std::array<Half, 3 * kMask + 1> table;
  for (size_t i = 0; i < table.size(); ++i) {
    table[i] = ToHalf(mean + deviation * (2.0f * static_cast<float>(i) / kMask - 3));
  }
  uint64_t counter = Mix(seed);
  for (Half& value : values) {
    const uint64_t bits = Mix(counter++);
    value = table[(bits & kMask) + (bits >> kBits & kMask) + (bits >> 2 * kBits & kMask)];
  }
}

std::string MadeUpWeights(const mil::Program& program, std::string weights) {
  for (const mil::Operation& operation : program.operations) {
    for (const auto& [name, literal] : operation.attributes) {
      const auto* blob = std::get_if<mil::BlobRef>(&literal.data);
      if (!blob) continue;
      const std::string_view payload = mil::ReadBlob(weights, blob->offset, literal.type);
      const std::span<char> bytes(weights.data() + (payload.data() - weights.data()), payload.size());
      if (literal.type.dtype != mil::DType::kFp16) {
        FillBytes(bytes, blob->offset);
        continue;
      }
      const mil::Shape& shape = operation.type.shape;
      const bool is_matrix = std::ranges::count_if(shape, [](int64_t n) { return n > 1; }) > 1;
      const float size = is_matrix ? 1 / std::sqrt(static_cast<float>(std::ranges::max(shape))) : 1;
      // Gains and scales are positive, and a scale multiplies int8 values.
      const float mean = name == "scale" ? size / 64 : is_matrix ? 0 : 1;
      std::vector<Half> values(bytes.size() / sizeof(Half));
      FillRandom(values, blob->offset, mean, mean > 0 ? mean / 4 : size);
      std::memcpy(bytes.data(), values.data(), bytes.size());
    }
  }
  return weights;
}

Prover::Prover(const mil::Signature& signature, Device& emulator, const ProgramSource& source,
               ProbeMaker maker, const Reporter& reporter)
    : signature_(signature),
      emulator_(emulator),
      reference_(emulator.Load(source)),
      maker_(std::move(maker)),
      reporter_(reporter) {}

// Signed values suit most programs, small ones those that overflow, and positive ones logarithms and roots.
Surfaces Prover::RandomInputs(int seed) {
  constexpr std::pair<float, float> kSpreads[kSeeds] = {{0, 0.5f}, {0, 0.0625f}, {0.25f, 0.0625f}};
  Surfaces inputs;
  for (const mil::Port& port : signature_.inputs) {
    const size_t size_bytes = SurfaceBytes(port.type), stream = inputs.size() * kSeeds + seed;
    const SurfaceLock lock(*inputs.emplace_back(emulator_.NewSurface(size_bytes)), Access::kWrite);
    if (port.type.dtype == mil::DType::kFp16) {
      FillRandom({lock.data<Half>(), size_bytes / sizeof(Half)}, stream, kSpreads[seed].first,
                 kSpreads[seed].second);
    } else {
      FillBytes({lock.data<char>(), size_bytes}, stream);
    }
  }
  return inputs;
}

Prover::Probe& Prover::ProbeFor(int seed) {
  if (seed < std::ssize(probes_)) return probes_[seed];
  std::optional<ProbeInputs> given = maker_ ? maker_(seed) : std::nullopt;
  Probe probe;
  probe.inputs = given ? given->surfaces : RandomInputs(seed);
  probe.expected = Run(*reference_, emulator_, probe.inputs);
  for (size_t i = 0; i < signature_.outputs.size(); ++i) {
    if (given && given->peak_output == i) {
      for (size_t row = 0; row < signature_.outputs[i].type.rows(); ++row) probe.parts.push_back({i, row});
    } else {
      probe.parts.push_back({i, std::nullopt});
    }
  }
  for (Part& part : probe.parts) {
    part.norm = Distance(probe, part, nullptr);
    // Nobody knows which chips flush subnormals.
    const double count = part.row ? 1 : mil::NumElements(signature_.outputs[part.output].type.shape);
    part.allowance =
        std::max((part.row ? kPeakTolerance : kTolerance) * part.norm, kHalfMinNormal * std::sqrt(count));
  }
  return probes_.emplace_back(std::move(probe));
}

Surfaces Prover::Run(Executable& program, Device& device, const Surfaces& inputs, int jitter) const {
  Surfaces copies, outputs;
  std::vector<Surface*> from, to;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (&device == &emulator_ && jitter == 0) {
      from.push_back(inputs[i].get());
      continue;
    }
    const mil::Type& type = signature_.inputs[i].type;
    const size_t size_bytes = SurfaceBytes(type);
    from.push_back(copies.emplace_back(device.NewSurface(size_bytes)).get());
    const SurfaceLock source(*inputs[i], Access::kRead), copy(*from.back(), Access::kWrite);
    std::memcpy(copy.data<void>(), source.data<void>(), size_bytes);
    if (jitter && type.dtype == mil::DType::kFp16)
      Jitter({copy.data<Half>(), size_bytes / sizeof(Half)}, jitter);
  }
  for (const mil::Port& port : signature_.outputs) {
    to.push_back(outputs.emplace_back(device.NewSurface(SurfaceBytes(port.type))).get());
    std::memset(SurfaceLock(*to.back(), Access::kWrite).data<void>(), kUnwritten, SurfaceBytes(port.type));
  }
  program.Evaluate(from, to);
  return outputs;
}

// From zero if nothing was found. NaN if an element was not written. Reports of what follows an overflow are
// too few to hold a device to them, so where the emulator overflows any number will do.
double Prover::Distance(const Probe& probe, const Part& part, const Surfaces* found) const {
  const mil::Type& type = signature_.outputs[part.output].type;
  const SurfaceLock expected(*probe.expected[part.output], Access::kRead);
  std::optional<SurfaceLock> actual;
  if (found) actual.emplace(*(*found)[part.output], Access::kRead);
  std::vector<float> a(type.columns()), b(type.columns());
  double sum = 0;
  for (size_t row = part.row.value_or(0), end = part.row ? row + 1 : type.rows(); row < end; ++row) {
    ReadRow(expected, type, row, a);
    if (actual) ReadRow(*actual, type, row, b);
    for (size_t i = 0; i < a.size(); ++i) {
      if (std::isfinite(a[i]) || std::isnan(b[i])) sum += static_cast<double>(a[i] - b[i]) * (a[i] - b[i]);
    }
  }
  return std::sqrt(sum);
}

void Prover::Calibrate(Probe& probe) {
  if (std::exchange(probe.is_calibrated, true)) return;
  for (int jitter = 1; jitter <= kJitterRuns; ++jitter) {
    const Surfaces moved = Run(*reference_, emulator_, probe.inputs, jitter);
    for (Part& part : probe.parts) {
      const double distance = Distance(probe, part, &moved);
      if (distance < kInfinity) part.allowance = std::max(part.allowance, kSensitivityMargin * distance);
    }
  }
}

std::optional<std::string> Prover::Compare(Probe& probe, const Surfaces& found) {
  for (const Part& part : probe.parts) {
    const double distance = Distance(probe, part, &found);
    if (distance > part.allowance) Calibrate(probe);
    if (distance <= part.allowance) continue;
    const std::string subject = (part.row ? "peak " + std::to_string(*part.row) + " of `" : "`") +
                                signature_.outputs[part.output].name + "`";
    if (std::isnan(distance)) return subject + " was not written, or holds NaN";
    if (std::isinf(distance)) return subject + " is infinite where the emulator's is not";
    if (distance == part.norm) return subject + " is all zeros, and the emulator's is not";
    return subject + " differs from the emulator's by " + Rounded(distance / part.norm) + " (relative L2)";
  }
  return std::nullopt;
}

Prover::Finding Prover::Test(Executable& candidate, Device& device) {
  Finding finding{std::nullopt, false};
  for (int seed = 0; seed < kSeeds; ++seed) {
    Probe& probe = ProbeFor(seed);
    ++reporter_.probes;
    const std::optional<std::string> disagreement = Compare(probe, Run(candidate, device, probe.inputs));
    if (disagreement) {
      if (!finding.disagreement) finding = {disagreement};
      continue;
    }
    // Agreement clears a form only on outputs that zeros would not have passed for.
    std::vector<bool> telling(signature_.outputs.size());
    for (const Part& part : probe.parts) {
      if (part.allowance < part.norm / 2) telling[part.output] = true;
    }
    if (std::ranges::count(telling, true) * 2 > std::ssize(telling)) return {};
  }
  return finding;
}

}  // namespace ane::proof
