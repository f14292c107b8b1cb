// The packing of packed_product.cc. The sums of lanes past the end of a part are discarded.

#if defined(ANE_AVX2)

// Loads a vector from each row at `offset`, where `count` elements are left.
template <class T>
ANE_INLINE void LoadRows(const T* const (&rows)[8], size_t offset, size_t count, Reading reading, Floats (&x)[8]) {
  if (count >= kLanes) [[likely]] {
#pragma GCC unroll 8
    for (size_t i = 0; i < 8; ++i) x[i] = Read(Load(rows[i] + offset), reading);
  } else {
#pragma GCC unroll 8
    for (size_t i = 0; i < 8; ++i) x[i] = Read(LoadFirst(rows[i] + offset, count), reading);
  }
}

ANE_INLINE void StoreRows(const Floats (&x)[8], float* to, size_t stride) {
#pragma GCC unroll 8
  for (size_t i = 0; i < 8; ++i) Store(x[i], to + i * stride);
}

ANE_INLINE void Transpose(Floats (&x)[8]) {
  Floats y[8];
#pragma GCC unroll 4
  for (size_t i = 0; i < 8; i += 2) {
    y[i] = __builtin_shufflevector(x[i], x[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    y[i + 1] = __builtin_shufflevector(x[i], x[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  }
  Floats z[8];
#pragma GCC unroll 4
  for (size_t i = 0; i < 8; i += 2) {
    const size_t j = i / 4 * 4 + i / 2 % 2;
    z[i] = __builtin_shufflevector(y[j], y[j + 2], 0, 1, 8, 9, 4, 5, 12, 13);
    z[i + 1] = __builtin_shufflevector(y[j], y[j + 2], 2, 3, 10, 11, 6, 7, 14, 15);
  }
#pragma GCC unroll 4
  for (size_t i = 0; i < 4; ++i) {
    x[i] = __builtin_shufflevector(z[i], z[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
    x[i + 4] = __builtin_shufflevector(z[i], z[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

// Where `width` is no multiple of 8, a store spills into the next step, which is written later.
template <class T, Reading kReading>
void PackAs(const T* from, const Part& part, size_t width, float* to) {
  const size_t stride = part.matrix.stride, lanes = part.lanes, depth = part.depth;
  const size_t panel_floats = PanelFloats(depth, width);
  if (!part.along_depth) {
    // A few stored rows at a time, so that their cache lines last until every panel has had its lanes.
    for (size_t step = 0; step < depth; step += 8) {
      const T* rows[8];
      for (size_t i = 0; i < 8; ++i) rows[i] = from + std::min(step + i, depth - 1) * stride;
      float* panel = to + step * width;
      for (size_t first = 0; first < lanes; first += width, panel += panel_floats) {
        for (size_t group = CeilDiv(width, kLanes); group-- > 0;) {
          const size_t lane = std::min(first + group * kLanes, lanes);
          Floats x[8];
          LoadRows(rows, lane, lanes - lane, kReading, x);
          StoreRows(x, panel + group * kLanes, width);
        }
      }
    }
    return;
  }
  for (size_t first = 0; first < lanes; first += width, to += panel_floats) {
    for (size_t group = CeilDiv(width, kLanes); group-- > 0;) {
      const T* rows[8];
      for (size_t i = 0; i < 8; ++i) rows[i] = from + std::min(first + group * kLanes + i, lanes - 1) * stride;
      for (size_t step = 0; step < depth; step += kLanes) {
        Floats x[8];
        LoadRows(rows, step, depth - step, kReading, x);
        Transpose(x);
        StoreRows(x, to + step * width + group * kLanes, width);
      }
    }
  }
}

// Writes a part as consecutive panels of `width` lanes.
void Pack(const Part& part, size_t width, float* to) {
  const Matrix& matrix = part.matrix;
  if (!matrix.halves) return PackAs<float, Reading::kIeee>(matrix.floats + part.offset, part, width, to);
  const auto pack = matrix.reading == Reading::kIeee     ? PackAs<Half, Reading::kIeee>
                    : matrix.reading == Reading::kEngine ? PackAs<Half, Reading::kEngine>
                                                         : PackAs<Half, Reading::kFlushed>;
  pack(matrix.halves + part.offset, part, width, to);
}

#endif
