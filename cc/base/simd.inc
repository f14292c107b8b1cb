// Vectors for one instruction set: see simd.h. Only this file uses intrinsics.

#define ANE_INLINE [[maybe_unused, gnu::always_inline]] inline

#if defined(ANE_AVX512)
constexpr size_t kLanes = 16;
#elif defined(ANE_AVX2)
constexpr size_t kLanes = 8;
#else
constexpr size_t kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

constexpr int32_t kMagnitudeBits = 0x7fffffff;
constexpr int32_t kInfinityBits = 0x7f800000;

// Subtracting zero, unlike adding it, keeps the sign of -0.
ANE_INLINE Floats Splat(float x) { return x - Floats{}; }
ANE_INLINE Ints Bits(Floats x) { return (Ints)x; }
ANE_INLINE Floats FromBits(Ints x) { return (Floats)x; }
ANE_INLINE Floats Abs(Floats x) { return FromBits(Bits(x) & kMagnitudeBits); }
ANE_INLINE Floats SignBit(Floats x) { return FromBits(Bits(x) & ~kMagnitudeBits); }
ANE_INLINE Floats WithSignOf(Floats magnitude, Floats x) {
  return FromBits(Bits(magnitude) | Bits(SignBit(x)));
}
ANE_INLINE Ints Max(Ints a, Ints b) { return a > b ? a : b; }

// Max and Min give `b` if either argument is NaN.
#if defined(ANE_AVX512)

// The unmasked intrinsics make GCC 12 warn of an uninitialized vector, so these mask in every lane.
constexpr __mmask16 kAllLanes = 0xffff;

ANE_INLINE Floats Max(Floats a, Floats b) { return _mm512_maskz_max_ps(kAllLanes, a, b); }
ANE_INLINE Floats Min(Floats a, Floats b) { return _mm512_maskz_min_ps(kAllLanes, a, b); }
ANE_INLINE Floats Sqrt(Floats x) { return _mm512_maskz_sqrt_ps(kAllLanes, x); }
ANE_INLINE Floats Load(const Half* from) {
  return _mm512_maskz_cvtph_ps(kAllLanes, _mm256_loadu_si256((const __m256i_u*)from));
}
ANE_INLINE void Store(Floats x, Half* to) {
  _mm256_storeu_si256((__m256i_u*)to, _mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(ANE_AVX2)

ANE_INLINE Floats Max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
ANE_INLINE Floats Min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
ANE_INLINE Floats Sqrt(Floats x) { return _mm256_sqrt_ps(x); }
ANE_INLINE Floats Load(const Half* from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u*)from)); }
ANE_INLINE void Store(Floats x, Half* to) {
  _mm_storeu_si128((__m128i_u*)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#else

ANE_INLINE Floats Max(Floats a, Floats b) { return a > b ? a : b; }
ANE_INLINE Floats Min(Floats a, Floats b) { return a < b ? a : b; }

#if defined(__aarch64__)

ANE_INLINE Floats Sqrt(Floats x) { return (Floats)vsqrtq_f32((float32x4_t)x); }
ANE_INLINE Floats Load(const Half* from) {
  return (Floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
ANE_INLINE void Store(Floats x, Half* to) {
  vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)x)));
}

#else

ANE_INLINE Floats Sqrt(Floats x) {
  for (size_t i = 0; i < kLanes; ++i) x[i] = std::sqrt(x[i]);
  return x;
}

// The difference between the two formats' exponent biases, in float32's position.
constexpr int32_t kRebias = (127 - 15) << 23;

ANE_INLINE Floats Load(const Half* from) {
  Halves halves;
  std::memcpy(&halves, from, sizeof halves);
  const Ints bits = __builtin_convertvector(halves, Ints), magnitude = bits & 0x7fff;
  const Ints normal = (magnitude << 13) + kRebias + ((magnitude >= 0x7c00) & kRebias);
  const Ints subnormal = Bits(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  return FromBits((magnitude < 0x400 ? subnormal : normal) | ((bits > 0x7fff) & ~kMagnitudeBits));
}

ANE_INLINE void Store(Floats x, Half* to) {
  const Ints magnitude = Bits(Abs(x));
  const Ints normal = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Beside 0.5, float32 has the spacing of float16's subnormals, so the addition does the rounding.
  const Ints subnormal = Bits(Abs(x) + 0.5f) - Bits(Splat(0.5f));
  const Ints special = 0x7c00 | ((magnitude > kInfinityBits) & 0x200);
  const Ints bits = Abs(x) < kHalfMinNormal ? subnormal : Abs(x) < 65536.0f ? normal : special;
  const Halves halves = __builtin_convertvector(bits | ((Bits(x) < 0) & 0x8000), Halves);
  std::memcpy(to, &halves, sizeof halves);
}

#endif
#endif

ANE_INLINE Floats Load(const float* from) {
  Floats x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

ANE_INLINE void Store(Floats x, float* to) { std::memcpy(to, &x, sizeof x); }

// The first `count` lanes, fewer than kLanes. The others load as zero.
template <class T>
ANE_INLINE Floats LoadFirst(const T* from, size_t count) {
  T lanes[kLanes] = {};
  std::memcpy(lanes, from, count * sizeof(T));
  return Load(lanes);
}

template <class T>
ANE_INLINE void StoreFirst(Floats x, T* to, size_t count) {
  T lanes[kLanes];
  Store(x, lanes);
  std::memcpy(to, lanes, count * sizeof(T));
}

// What a widened float16 means.
ANE_INLINE Floats Read(Floats x, Reading reading) {
  if (reading == Reading::kIeee) return x;
  x = Min(x, Splat(std::numeric_limits<float>::infinity()));
  return reading == Reading::kFlushed ? FromBits(Bits(x) & (Abs(x) >= kHalfMinNormal)) : x;
}

ANE_INLINE float SumOfLanes(Floats x) {
  float sum = 0;
  for (size_t i = 0; i < kLanes; ++i) sum += x[i];
  return sum;
}
