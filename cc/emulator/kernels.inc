// The kernels of kernels.cc.

template <class T>
constexpr bool kEngine = std::is_same_v<T, Half>;

// A fused step visits each of its tensors for one short block at a time, which the CPU does not foresee.
constexpr size_t kAhead = 1024;

ANE_INLINE Floats Where(Ints condition, Floats x) { return FromBits(condition & Bits(x)); }

// A value that the hardware's conversion to float16, which rounds ties to even, takes to the engine's result.
// Setting the lowest bit moves ties, and nothing else, past the midpoint. It would also make infinity a NaN.
ANE_INLINE Floats BreakTies(Floats x) {
  return Where(x == x, FromBits(Bits(Max(Min(x, Splat(0x1p17f)), Splat(-0x1p17f))) | 1));
}

template <class T>
ANE_INLINE Floats Round(Floats x) {
  if constexpr (!kEngine<T>) return x;
  Half halves[kLanes];
  Store(BreakTies(x), halves);
  return Load(halves);
}

// Within about one float32 ulp, and zero below 2^-124, where subnormal arithmetic would be slow.
ANE_INLINE Floats Exp(Floats x) {
  constexpr float kLowest = -86, kToInteger = 0x1.8p23f;
  const Floats clamped = Max(Splat(kLowest), Min(Splat(89), x));
  const Floats shifted = clamped * 1.44269504f + kToInteger, n = shifted - kToInteger;
  const Floats r = clamped - n * 0x1.63p-1f + n * 2.12194440e-4f;  // x - n log 2, with log 2 in two parts.
  Floats series = r * (1.0f / 5040) + 1.0f / 720;
  series = ((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6;
  series = ((series * r + 0.5f) * r + 1.0f) * r + 1.0f;
  const Floats half_power =
      FromBits(((Bits(shifted) & 0x1ff) + 126) << 23);  // 2^(n - 1), since n may be 128.
  return Where(~(x < kLowest), series * half_power * 2.0f);
}

template <class T>
ANE_INLINE Floats Maximum(Floats x, Floats y) {
  return kEngine<T> ? Max(x, y) : x != x ? x : Max(x, y);
}

template <class T>
ANE_INLINE Floats Minimum(Floats x, Floats y) {
  return kEngine<T> ? Min(x, y) : x != x ? x : Min(x, y);
}

template <float (*kScalar)(float)>
ANE_INLINE Floats EachLane(Floats x) {
  for (size_t i = 0; i < kLanes; ++i) x[i] = kScalar(x[i]);
  return x;
}

template <class T, Function kFunction>
ANE_INLINE Floats Compute(Floats x, Floats y, Floats z, float p) {
  const Floats one = Splat(1);
  switch (kFunction) {
    case Function::kAdd:
      return Round<T>(x + y);
    case Function::kSub:
      return Round<T>(x - y);
    case Function::kMul:
      return Round<T>(x * y);
    case Function::kDiv:
      return Round<T>(x / (kEngine<T> ? y + 0.0f : y));  // The engine's reciprocal of -0 is +inf.
    case Function::kPow:
      for (size_t i = 0; i < kLanes; ++i) x[i] = std::pow(x[i], y[i]);
      return Round<T>(x);
    case Function::kMaximum:
      return Maximum<T>(x, y);
    case Function::kMinimum:
      return Minimum<T>(x, y);
    case Function::kEqual:
      return Where(x == y, one);
    case Function::kNotEqual:
      return Where(x != y, one);
    case Function::kLess:
      return Where(x < y, one);
    case Function::kLessEqual:
      return Where(x <= y, one);
    case Function::kGreater:
      return Where(x > y, one);
    case Function::kGreaterEqual:
      return Where(x >= y, one);
    case Function::kSelect:
      return x != 0.0f ? y : z;
    case Function::kAbs:
      return Abs(x);
    case Function::kExp:
      return Round<T>(Exp(x));
    case Function::kTabulatedExp:
      return Round<T>(EachLane<TabulatedExp2>(Round<T>(x * kHalfLog2E)));
    case Function::kSqrt:
      return Round<T>(Sqrt(x));
    case Function::kSigmoid:
      return kEngine<T> ? Round<T>(EachLane<TabulatedSigmoid>(x)) : one / (one + Exp(-x));
    case Function::kSilu:
      return kEngine<T> ? Round<T>(EachLane<TabulatedSilu>(x)) : x / (one + Exp(-x));
    case Function::kTanh:
      return kEngine<T> ? Round<T>(EachLane<TabulatedTanh>(x)) : EachLane<tanhf>(x);
    case Function::kInverse:
      return Round<T>(one / (x + p));
    case Function::kLog:
      return kEngine<T> ? Round<T>(x + p == 0.0f ? Splat(kLogOfZero) : EachLane<logf>(x + p))
                        : EachLane<logf>(x + p);
    case Function::kRsqrt:
      return Round<T>(one / Sqrt(x + p));
    case Function::kScale:
      return Round<T>(x * p);
    case Function::kQuantize:
      return Max(Splat(-128), Min(Splat(127), EachLane<roundf>(Round<T>(x * Round<T>(one / p)))));
    case Function::kSaturate:
      return Abs(x) > p ? WithSignOf(Splat(kInfinity), x) : x;
    case Function::kCount:
      break;
  }
  return x;
}

template <class T, Function kFunction>
void ApplyOne(const float* x, const float* y, const float* z, float p, float* to, size_t count) {
#pragma GCC unroll 2
  for (size_t i = 0; i < count; i += kLanes) {
    Store(Compute<T, kFunction>(Load(x + i), Load(y + i), Load(z + i), p), to + i);
  }
}

template <class T, size_t... kFunctions>
void Apply(Function function, const float* x, const float* y, const float* z, float p, float* to,
           size_t count) {
  static constexpr std::array kTable = {&ApplyOne<T, static_cast<Function>(kFunctions)>...};
  kTable[static_cast<size_t>(function)](x, y, z, p, to, count);
}

template <class T>
void LoadAll(const T* from, float* to, size_t count) {
  constexpr Reading kReading = kEngine<T> ? Reading::kEngine : Reading::kIeee;
  size_t i = 0;
#pragma GCC unroll 4
  for (; i + kLanes <= count; i += kLanes) {
    __builtin_prefetch(from + i + kAhead);
    Store(Read(Load(from + i), kReading), to + i);
  }
  if (i < count) StoreFirst(Read(LoadFirst(from + i, count - i), kReading), to + i, count - i);
}

template <class T, bool kLimited>
ANE_INLINE Floats AsResult(Floats x, float floor, float ceiling) {
  if constexpr (kLimited) {
    x = Abs(x) >= ceiling ? WithSignOf(Splat(kInfinity), x) : Where(~(Abs(x) < floor), x);
  }
  return kEngine<T> ? BreakTies(x) : x;
}

template <class T, bool kLimited>
void StoreLimited(const float* from, T* to, size_t count, float floor, float ceiling) {
  size_t i = 0;
#pragma GCC unroll 2
  for (; i + kLanes <= count; i += kLanes) {
    __builtin_prefetch(to + i + kAhead, 1);
    Store(AsResult<T, kLimited>(Load(from + i), floor, ceiling), to + i);
  }
  if (i < count)
    StoreFirst(AsResult<T, kLimited>(LoadFirst(from + i, count - i), floor, ceiling), to + i, count - i);
}

template <class T>
void StoreAll(const float* from, T* to, size_t count) {
  StoreLimited<T, false>(from, to, count, 0, kInfinity);
}

template <class T, Reduction kReduction>
ANE_INLINE Floats Combine(Floats x, Floats y) {
  return kReduction == Reduction::kSum   ? x + y
         : kReduction == Reduction::kMax ? Maximum<T>(x, y)
                                         : Minimum<T>(x, y);
}

template <class T, Reduction kReduction>
float Fold(const float* values, size_t count) {
  const Floats start = Splat(kReduction == Reduction::kSum ? 0 : values[0]);
  Floats parts[4] = {start, start, start, start};
  size_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
#pragma GCC unroll 4
    for (size_t j = 0; j < 4; ++j) parts[j] = Combine<T, kReduction>(parts[j], Load(values + i + j * kLanes));
  }
  const Floats lanes = Combine<T, kReduction>(Combine<T, kReduction>(parts[0], parts[1]),
                                              Combine<T, kReduction>(parts[2], parts[3]));
  Floats result = start;
  for (size_t j = 0; j < kLanes; ++j) result = Combine<T, kReduction>(result, Splat(lanes[j]));
  for (; i < count; ++i) result = Combine<T, kReduction>(result, Splat(values[i]));
  return result[0];
}

template <class T>
float Reduce(Reduction reduction, const float* values, size_t count) {
  if (reduction == Reduction::kMax) return Fold<T, Reduction::kMax>(values, count);
  if (reduction == Reduction::kMin) return Fold<T, Reduction::kMin>(values, count);
  const float sum = Fold<T, Reduction::kSum>(values, count);
  return reduction == Reduction::kMean ? sum / count : sum;
}

template <class T>
ANE_INLINE Floats ExpOfDifference(Floats x, float peak) {
  const Floats difference = x - peak;
  return Exp(kEngine<T> ? Where(difference == difference, difference) : difference);
}

template <class T>
void Softmax(float* row, size_t count) {
  const float peak = Fold<T, Reduction::kMax>(row, count);
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) Store(ExpOfDifference<T>(Load(row + i), peak), row + i);
  if (i < count) StoreFirst(ExpOfDifference<T>(LoadFirst(row + i, count - i), peak), row + i, count - i);
  const float scale = 1 / Fold<T, Reduction::kSum>(row, count);
  for (i = 0; i < count; ++i) row[i] *= scale;
}

template <class T, class Functions = std::make_index_sequence<static_cast<size_t>(Function::kCount)>>
constexpr Kernels<T> kKernels = {};

template <class T, size_t... kFunctions>
constexpr Kernels<T> kKernels<T, std::index_sequence<kFunctions...>> = {
    LoadAll<T>, StoreAll<T>, StoreLimited<T, true>, Apply<T, kFunctions...>, Reduce<T>, Softmax<T>,
};

static_assert(kPadding % kLanes == 0);
