// Frozen float16 matrices whose only copy is a surface.
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <stdexcept>

#include "base/buffer.h"
#include "base/half.h"
#include "base/parallel.h"
#include "base/transpose.h"
#include "python/bindings.h"
#include "python/dispatcher.h"
#include "runtime/staging/transfer.h"

namespace ane {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

constexpr size_t kStripRows = 32;  // Transposed, they fill a cache line.

// Rounds a matrix, or its transpose, to float16. Returns its largest magnitude before rounding.
float Narrow(const Array& from, bool transposes, Half* to) {
  const size_t rows = from.shape[0], columns = from.shape[1];
  std::vector<float> peaks(RoundUp(rows, kStripRows) / kStripRows);
  ParallelFor(rows, kStripRows, [&](size_t begin, size_t end) {
    std::vector<float> scratch;
    std::vector<Half> strip(transposes ? (end - begin) * columns : 0);
    Half* const rounded = transposes ? strip.data() : to + begin * columns;
    Measurement measured;
    for (size_t i = begin; i < end; ++i) {
      const float* const row = AsFloat32(from, i * columns, columns, scratch);
      measured.Merge(FloatToHalfMeasured(row, rounded + (i - begin) * columns, columns));
    }
    peaks[begin / kStripRows] = measured.peak;
    if (transposes) Transpose(strip.data(), columns, to + begin, rows, end - begin, columns);
  });
  return *std::ranges::max_element(peaks);
}

// Puts a matrix into a new surface, and returns its address and largest magnitude. Rows of zeros follow it,
// up to a multiple of 32, so that a product can also sum over the rows (C14).
std::pair<void*, float> MoveIn(Runtime& runtime, const Array& from, bool transposes) {
  const size_t rows = from.shape[transposes], row_bytes = from.shape[!transposes] * sizeof(Half);
  SharedSurface surface = runtime.device().NewSurface(RoundUp(rows, kRowMultiple) * row_bytes);
  const SurfaceLock lock(*surface, Surface::Access::kWrite);
  const float peak = Narrow(from, transposes, lock.data<Half>());
  std::memset(lock.data<char>() + rows * row_bytes, 0, surface->size_bytes() - rows * row_bytes);
  runtime.residents().Adopt(lock.data<void>(), surface);
  return {lock.data<void>(), peak};
}

void MoveOut(void* address) noexcept {
  try {
    Dispatcher::Get().WithRuntime([&](Runtime& runtime) { runtime.Unpin(address, Baking::kNone); });
  } catch (const std::runtime_error&) {
    // The process is exiting, and the surface has gone with the runtime.
  }
}

std::pair<nb::ndarray<nb::numpy, Half>, float> InSurface(
    nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu> bits, const std::string& dtype,
    bool transposes) {
  static const std::map<std::pair<std::string, size_t>, Array::Type> kTypes = {
      {{"float32", 4}, Array::Type::kF32},
      {{"float16", 2}, Array::Type::kF16},
      {{"bfloat16", 2}, Array::Type::kBF16}};
  if (bits.size() == 0) throw std::invalid_argument("the matrix is empty");
  const Array from{kTypes.at({dtype, bits.itemsize()}),
                   const_cast<void*>(bits.data()),
                   {bits.shape_ptr(), bits.shape_ptr() + 2}};
  std::pair<void*, float> moved;
  {
    const nb::gil_scoped_release release;
    Dispatcher::Get().WithRuntime([&](Runtime& runtime) { moved = MoveIn(runtime, from, transposes); });
  }
  const auto [address, peak] = moved;
  return {{address, {bits.shape(transposes), bits.shape(!transposes)}, nb::capsule(address, MoveOut)}, peak};
}

}  // namespace

void BindFrozen(nb::module_ module) {
  module.def("in_surface", InSurface, "bits"_a.noconvert(), "dtype"_a, "transposes"_a);
}

}  // namespace ane
