// The kernels of blas.cc.

void Widen(const Half* from, float* to, size_t count, Reading reading) {
  size_t i = 0;
#pragma GCC unroll 4
  for (; i + kLanes <= count; i += kLanes) Store(Read(Load(from + i), reading), to + i);
  if (i < count) StoreFirst(Read(LoadFirst(from + i, count - i), reading), to + i, count - i);
}

float Dot(const float* a, const float* b, size_t count) {
  Floats sums[4] = {};
  size_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
#pragma GCC unroll 4
    for (size_t j = 0; j < 4; ++j) sums[j] += Load(a + i + j * kLanes) * Load(b + i + j * kLanes);
  }
  float sum = SumOfLanes(sums[0] + sums[1] + sums[2] + sums[3]);
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

void AddMultiple(float factor, const float* from, float* to, size_t count) {
  size_t i = 0;
#pragma GCC unroll 4
  for (; i + kLanes <= count; i += kLanes) Store(Load(to + i) + factor * Load(from + i), to + i);
  for (; i < count; ++i) to[i] += factor * from[i];
}
