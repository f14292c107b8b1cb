#include "emulator/execute.h"

#include <cmath>
#include <cstring>
#include <limits>

#include "base/buffer.h"
#include "base/parallel.h"
#include "base/transpose.h"
#include "emulator/fixed_point.h"

namespace ane::emulator {
namespace {

// Floats in a slot. It is small, so that a fused step's slots stay in the first-level cache.
constexpr size_t kBlock = 1024;
constexpr size_t kGrain = 16 * kBlock;  // Elements that a thread takes at a time.
constexpr size_t kShortRun = 16;        // Shorter runs are gathered before they are converted.

static_assert(kBlock % kPadding == 0);

// The matrices of a view's last two axes, one for each index of the others.
class Matrices {
 public:
  explicit Matrices(const View& view) : rows(view.axes.end()[-2]), columns(view.axes.back()), batch(view) {
    batch.axes.resize(view.axes.size() - 2);
  }

  template <class T>
  Matrix At(const T* buffer, size_t index) const {
    const T* const data = buffer + batch.PositionOf(index);
    // The stride of an axis of length one is arbitrary, but a BLAS checks it.
    if (columns.stride == 1 || columns.size == 1) return {data, rows.size == 1 ? columns.size : rows.stride};
    return {data, columns.stride, true};
  }

  Axis rows, columns;
  View batch;
};

template <class T>
class Executor {
 public:
  Executor(const Schedule& schedule, const Memory<T>& memory, const Blas& blas, const Chip* chip,
           Arithmetic arithmetic)
      : kernels_(Kernels<T>::Get()), blas_(blas), chip_(chip), arithmetic_(arithmetic) {
    for (const Storage& storage : schedule.buffers) {
      // A schedule writes only to outputs and the arena.
      buffers_.push_back(
          const_cast<T*>(storage.kind == Storage::Kind::kInput    ? memory.inputs[storage.place]
                         : storage.kind == Storage::Kind::kOutput ? memory.outputs[storage.place]
                         : storage.kind == Storage::Kind::kArena  ? memory.arena + storage.place
                                                                  : memory.constants + storage.place));
    }
  }

  void operator()(const MapStep& step) const {
    std::vector<const MapStep::Fold*> folds;
    for (const MapStep::Node& node : step.nodes) {
      for (const MapStep::Fold& fold : node.folds) folds.push_back(&fold);
    }
    const size_t length = step.count / step.rows, per_row = CeilDiv(length, kBlock),
                 blocks = step.rows * per_row;
    std::vector<float> partials(folds.size() * blocks);
    ParallelFor(blocks, kGrain / kBlock, [&](size_t first, size_t end) {
      thread_local Buffer scratch;
      float* const slots = scratch.Reserve<float>(step.slots * kBlock);
      for (const MapStep::Node& node : step.nodes) {
        if (node.uniform()) Load(*node.source, 0, std::min(kBlock, length), slots + node.slot * kBlock);
      }
      for (size_t block = first; block < end; ++block) {
        const size_t column = block % per_row * kBlock;
        RunBlock(step, block / per_row * length + column, std::min(kBlock, length - column), slots, partials,
                 block, blocks);
      }
    });
    for (size_t i = 0; i < folds.size(); ++i) {
      float* const values = &partials[i * blocks];
      const size_t rows = folds[i]->to.count(), parts = blocks / rows;
      for (size_t row = 0; row < rows; ++row) {
        values[row] = kernels_.reduce(folds[i]->reduction, values + row * parts, parts);
      }
      Store(values, folds[i]->to, 0, rows);
    }
  }

  void operator()(const TransposeStep& step) const {
    constexpr size_t kTile = 4096;
    View from = step.from, to = step.to;
    const Axis rows = from.axes.back(), columns = to.axes[step.axis];
    for (View* others : {&from, &to}) others->axes.back().size = others->axes[step.axis].size = 1;
    const size_t height = std::max<size_t>(64, kTile / columns.size / 8 * 8);
    const size_t width = std::max<size_t>(64, kTile / rows.size / 8 * 8);
    const size_t down = CeilDiv(rows.size, height), across = CeilDiv(columns.size, width);
    const size_t tile_size = std::min(height, rows.size) * std::min(width, columns.size);
    ParallelFor(from.count() * down * across, kGrain / tile_size, [&](size_t begin, size_t end) {
      for (size_t tile = begin; tile < end; ++tile) {
        const size_t matrix = tile / (down * across), i = tile / across % down * height,
                     j = tile % across * width;
        Transpose(buffers_[from.buffer] + from.PositionOf(matrix) + i * rows.stride + j, rows.stride,
                  buffers_[to.buffer] + to.PositionOf(matrix) + j * columns.stride + i, columns.stride,
                  std::min(height, rows.size - i), std::min(width, columns.size - j));
      }
    });
  }

  void operator()(const RowStep& step) const {
    const size_t length = step.length, rows_at_once = CeilDiv(2 * kBlock, length);
    ParallelFor(step.from.count() / length, kGrain / length, [&](size_t begin, size_t end) {
      Buffer scratch;
      float* const values = scratch.Reserve<float>(rows_at_once * length);
      for (size_t first = begin; first < end; first += rows_at_once) {
        const size_t rows = std::min(rows_at_once, end - first);
        Load(step.from, first * length, rows * length, values);
        if (step.reduction) {
          for (size_t i = 0; i < rows; ++i)
            values[i] = kernels_.reduce(*step.reduction, values + i * length, length);
          Store(values, step.to, first, rows);
        } else {
          for (size_t i = 0; i < rows; ++i) kernels_.softmax(values + i * length, length);
          Store(values, step.to, first * length, rows * length);
        }
      }
    });
  }

  void operator()(const MatmulStep& step) const {
    const Matrices a(step.a), b(step.b), c(step.c);
    const bool flush = chip_ && chip_->flushes_subnormals;
    const float floor = flush ? kHalfMinNormal : 0;
    const bool vanishes = chip_ && !step.has_taps && a.columns.size % chip_->contraction_multiple;  // C14.
    const float ceiling = chip_ ? chip_->sum_limit : std::numeric_limits<float>::infinity();
    std::vector<Product> products;
    for (size_t i = 0; i < c.batch.count(); ++i) {
      Product product{c.rows.size, c.columns.size, a.columns.size, a.At(buffers_[step.a.buffer], i),
                      b.At(buffers_[step.b.buffer], i)};
      product.a.reading = product.b.reading = flush ? Reading::kFlushed : Reading::kEngine;
      products.push_back(product);
    }
    SumProducts(products, [&](const ProductTile& tile) {
      T* const to = buffers_[step.c.buffer] + c.batch.PositionOf(tile.product) + tile.column;
      for (size_t i = 0; i < tile.rows; ++i) {
        T* const row = to + (tile.row + i) * c.rows.stride;
        kernels_.store_sums(tile.values + i * tile.columns, row, tile.columns, floor, ceiling);
        if (vanishes) std::fill_n(row, tile.columns, T{0});
      }
    });
  }

 private:
  void SumProducts(std::span<const Product> products,
                   const std::function<void(const ProductTile&)>& consume) const {
    // The BLAS shows only whole sums, so a partial sum that passes the ceiling and comes back goes unnoticed
    // (C13).
    if (arithmetic_ == Arithmetic::kFast) return blas_.Gemm(products, consume);
    if (arithmetic_ == Arithmetic::kExact) return FixedPointGemm(products, consume);
    FixedPointGemm(products, [&](ProductTile tile) {
      std::vector<float> values(tile.values, tile.values + tile.rows * tile.columns);
      std::ranges::replace_if(
          values, [](float sum) { return std::isinf(sum); }, 0.0f);
      tile.values = values.data();
      consume(tile);
    });
  }

  Function Variant(Function function) const {
    return function == Function::kExp && arithmetic_ != Arithmetic::kFast ? Function::kTabulatedExp
                                                                          : function;
  }

  // Takes the elements from `begin` through every node. `partials` is [folds, blocks].
  void RunBlock(const MapStep& step, size_t begin, size_t count, float* slots, std::span<float> partials,
                size_t block, size_t blocks) const {
    const auto slot = [&](int node) { return slots + step.nodes[node].slot * kBlock; };
    size_t partial = block;
    for (const MapStep::Node& node : step.nodes) {
      float* const values = slots + node.slot * kBlock;
      if (node.function == Function::kMul && step.nodes[node.operands[1]].uniform() &&
          *slot(node.operands[1]) == 1) {
        std::copy_n(slot(node.operands[0]), count, values);  // Most of the compiler's scale factors are one.
      } else if (!node.source) {
        kernels_.apply(Variant(node.function), slot(node.operands[0]), slot(node.operands[1]),
                       slot(node.operands[2]), node.parameter, values, count);
      } else if (!node.uniform()) {
        Load(*node.source, begin, count, values);
      }
      for (const View& to : node.stores) Store(values, to, begin, count);
      for (const MapStep::Fold& fold : node.folds) {
        partials[partial] = kernels_.reduce(fold.reduction, values, count);
        partial += blocks;
      }
    }
  }

  void Load(const View& view, size_t begin, size_t count, float* to) const {
    const T* const buffer = buffers_[view.buffer];
    const size_t run = view.axes.back().size, stride = view.axes.back().stride;
    if (stride == 1 && run >= kShortRun) {
      return ForEachRun(view, begin, count, [&](size_t at, size_t done, size_t size) {
        kernels_.load(buffer + at, to + done, size);
      });
    }
    alignas(64) T gathered[kBlock];
    for (size_t first = 0; first < count; first += kBlock) {
      const size_t part = std::min(kBlock, count - first);
      ForEachRun(view, begin + first, part, [&](size_t at, size_t done, size_t size) {
        if (stride == 0) {
          std::fill_n(gathered + done, size, T{buffer[at]});
        } else {
          for (size_t i = 0; i < size; ++i) gathered[done + i] = buffer[at + i * stride];
        }
      });
      kernels_.load(gathered, to + first, part);
    }
  }

  void Store(const float* from, const View& view, size_t begin, size_t count) const {
    T* const buffer = buffers_[view.buffer];
    const size_t run = view.axes.back().size, stride = view.axes.back().stride;
    if (stride == 1 && run >= kShortRun) {
      return ForEachRun(view, begin, count, [&](size_t at, size_t done, size_t size) {
        kernels_.store(from + done, buffer + at, size);
      });
    }
    alignas(64) T converted[kBlock];
    for (size_t first = 0; first < count; first += kBlock) {
      const size_t part = std::min(kBlock, count - first);
      kernels_.store(from + first, converted, part);
      ForEachRun(view, begin + first, part, [&](size_t at, size_t done, size_t size) {
        for (size_t i = 0; i < size; ++i) buffer[at + i * stride] = converted[done + i];
      });
    }
  }

  const Kernels<T>& kernels_;
  const Blas& blas_;
  const Chip* const chip_;
  const Arithmetic arithmetic_;
  std::vector<T*> buffers_;
};

}  // namespace

template <class T>
void Execute(const Schedule& schedule, const Memory<T>& memory, const Blas& blas, const Chip* chip,
             Arithmetic arithmetic) {
  const Executor<T> executor(schedule, memory, blas, chip, arithmetic);
  for (const Step& step : schedule.steps) std::visit(executor, step);
}

template void Execute(const Schedule&, const Memory<Half>&, const Blas&, const Chip*, Arithmetic);
template void Execute(const Schedule&, const Memory<float>&, const Blas&, const Chip*, Arithmetic);

}  // namespace ane::emulator
