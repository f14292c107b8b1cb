// Transposes a matrix, in squares that fit the vector registers.
#pragma once

#include <cstddef>
#include <cstring>

namespace ane {

template <class T>
void Transpose8x8(const T* from, size_t from_stride, T* to, size_t to_stride) {
  typedef T Row __attribute__((vector_size(8 * sizeof(T))));
  Row rows[8], next[8];
  for (size_t i = 0; i < 8; ++i) std::memcpy(&rows[i], from + i * from_stride, sizeof(Row));
    // Interleaving rows i and i + 4 three times transposes the square.
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    for (size_t i = 0; i < 4; ++i) {
      next[2 * i] = __builtin_shufflevector(rows[i], rows[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      next[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
    for (size_t i = 0; i < 8; ++i) rows[i] = next[i];
  }
  for (size_t i = 0; i < 8; ++i) std::memcpy(to + i * to_stride, &rows[i], sizeof(Row));
}

// to[j, i] = from[i, j]
template <class T>
void Transpose(const T* from, size_t from_stride, T* to, size_t to_stride, size_t rows, size_t columns) {
  const size_t whole_rows = rows / 8 * 8, whole_columns = columns / 8 * 8;
  for (size_t j = 0; j < whole_columns; j += 8) {
    for (size_t i = 0; i < whole_rows; i += 8) {
      Transpose8x8(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride);
    }
  }
  for (size_t j = 0; j < columns; ++j) {
    for (size_t i = j < whole_columns ? whole_rows : 0; i < rows; ++i)
      to[j * to_stride + i] = from[i * from_stride + j];
  }
}

}  // namespace ane
