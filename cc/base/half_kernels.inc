// The kernels of half.cc.

template <class From, class To>
void Convert(const From* from, To* to, size_t count, float scale) {
  size_t i = 0;
#pragma GCC unroll 4
  for (; i + kLanes <= count; i += kLanes) Store(Load(from + i) * scale, to + i);
  if (i < count) StoreFirst(LoadFirst(from + i, count - i) * scale, to + i, count - i);
}

// Measures a block short enough to sum in float32, and converts it if kStore.
template <bool kStore, class From, class To>
Measurement MeasureBlock(const From* from, To* to, size_t count, float scale) {
  Ints peaks{};         // As integers, magnitudes keep their order, and NaN lies above infinity.
  Floats sums[4] = {};  // Independent sums hide the latency of an addition.
  size_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
#pragma GCC unroll 4
    for (size_t j = 0; j < 4; ++j) {
      const Floats x = Load(from + i + j * kLanes);
      peaks = Max(peaks, Bits(Abs(x)));
      sums[j] += x * x;
      if constexpr (kStore) Store(x * scale, to + i + j * kLanes);
    }
  }
  for (; i < count; i += kLanes) {
    const size_t lanes = std::min(kLanes, count - i);
    const Floats x = LoadFirst(from + i, lanes);
    peaks = Max(peaks, Bits(Abs(x)));
    sums[0] += x * x;
    if constexpr (kStore) StoreFirst(x * scale, to + i, lanes);
  }
  int32_t peak = 0;
  for (size_t j = 0; j < kLanes; ++j) peak = peaks[j] > peak ? peaks[j] : peak;
  return {std::bit_cast<float>(peak), SumOfLanes(sums[0] + sums[1] + sums[2] + sums[3]),
          peak >= kInfinityBits};
}
