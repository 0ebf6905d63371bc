// Vectors of floats in the compiler's own vector extension, so one source serves AVX2, AVX-512 and NEON.
// Every function also takes a scalar, for the tail of a row and for fp64.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

constexpr int64_t kStep = 2 * kLanes;
constexpr int64_t kGrain = 32768;  // the fewest elements that are worth a thread
constexpr double kLog2E = 1.4426950408889634;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

#define INLINE inline __attribute__((always_inline))

template <class To, class From>
INLINE To bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

INLINE Floats splat(float x) { return x - Floats{}; }

// The larger of the two; `x` if either is NaN.
template <class F>
INLINE F at_least(F x, F floor) {
  return floor > x ? floor : x;
}

#if defined(__AVX512F__)  // one instruction, which GCC does not find when `floor` is a constant
INLINE Floats at_least(Floats x, Floats floor) { return _mm512_max_ps(floor, x); }
#elif defined(__AVX2__)
INLINE Floats at_least(Floats x, Floats floor) { return _mm256_max_ps(floor, x); }
#endif

#if defined(__FMA__) && !defined(__AVX512F__) && defined(__AVX2__)
constexpr bool kFoldsShift = true;
INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
#else
constexpr bool kFoldsShift = false;
INLINE Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }
#endif

constexpr float kRound = 12582912.0f + 127;  // adding it to t leaves round(t) + 127 in the low bits

INLINE Floats power_of(Floats rounded) { return bits<Floats>(bits<Words>(rounded) << 23); }

// k * 2^f for f in [-1/2, 1/2].
template <bool kCoarse>
INLINE Floats exp2_near_zero(Floats f, float k) {
  if constexpr (kCoarse) return ((f * (k * 5.50089318e-02f) + k * 2.42210979e-01f) * f + k * 6.93282929e-01f) * f + k;
  const Floats high = (f * (k * 1.32647275e-3f) + k * 9.67151299e-3f) * f + k * 5.55073358e-2f;
  return ((high * f + k * 2.40222424e-1f) * f + k * 6.93147004e-1f) * f + k;
}

// 2^t for t <= 0: to 2e-7, or to 1e-4 if `kCoarse`. It is exactly 0 from -150 down, and NaN comes through.
#if defined(__AVX512DQ__)  // one instruction takes the fraction, and one applies the whole part
template <bool kCoarse = false>
INLINE Floats exp2_of(Floats t) {
  const Floats f = _mm512_reduce_ps(t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);  // t - floor(t), or 0 for -inf
  Floats slope;
  if constexpr (kCoarse) {
    slope = (f * 7.70666438e-2f + 2.27645426e-1f) * f + 6.95116689e-1f;
  } else {
    slope = (f * 1.86713166e-3f + 9.01702695e-3f) * f + 5.57999155e-2f;
    slope = (slope * f + 2.40164449e-1f) * f + 6.93151312e-1f;
  }
  return _mm512_scalef_ps(slope * f + 1.0f, t);
}
#else
template <bool kCoarse = false>
INLINE Floats exp2_of(Floats t) {
  t = at_least(t, splat(-127));
  const Floats rounded = t + kRound, f = t - (rounded - kRound);
  return power_of(rounded) * exp2_near_zero<kCoarse>(f, 1);
}
#endif

// 2^(u * scale - whole) for u <= top, where `whole` is the integer nearest to top * scale. With AVX2 alone the softmax
// is bound by arithmetic, so this folds the shift into the rounding, and a factor into the polynomial.
template <bool kCoarse>
class ShiftedExp2 {
 public:
  static bool serves(float top, float scale) { return kFoldsShift && std::abs(top * scale) < 0x1p14f; }

  INLINE ShiftedExp2(float top, float scale)
      : scale_(scale), whole_(std::nearbyint(top * scale)), floor_((whole_ - 127) / scale) {}

  // The logarithm of the result at `u`.
  double exponent(float u) const { return double{u} * scale_ - whole_; }

  INLINE Floats times_plus(Floats u, float factor, Floats constant) const {
    const Floats round = splat(kRound - whole_);
    u = at_least(u, splat(floor_));
    const Floats rounded = fused(u, splat(scale_), round), f = fused(u, splat(scale_), round - rounded);
    return power_of(rounded) * exp2_near_zero<kCoarse>(f, factor) + constant;
  }

 private:
  float scale_, whole_, floor_;
};

template <bool kCoarse = false, class Real>
INLINE Real exp2_of(Real t) {
  return std::exp2(t);
}

// log2(x) for a normal, positive x, to 2e-7. With x = 2^n * f and f near 1, it is a series in (f - 1) / (f + 1).
INLINE Floats log2_of(Floats x) {
  constexpr uint32_t kOne = 0x3f800000u, kRootHalf = 0x3f3504f3u;
  const Words moved = bits<Words>(x) + (kOne - kRootHalf);
  const Floats n = bits<Floats>(moved >> 23 | 0x4b000000u) - (8388608.0f + 127);
  const Floats f = bits<Floats>((moved & 0x007fffffu) + kRootHalf);
  const Floats t = (f - 1.0f) / (f + 1.0f), s = t * t;
  return n + t * (2.88539008f + s * (0.96179669f + s * (0.57707802f + s * (0.41219858f + s * 0.32059890f))));
}

template <class Real>
INLINE Real log2_of(Real x) {
  return std::log2(x);
}

INLINE Floats tanh_of(Floats x) {
  const Words sign = bits<Words>(x) & 0x80000000u;
  const Floats size = bits<Floats>(bits<Words>(x) ^ sign);
  const Floats e = exp2_of(size * -2.88539008f);
  const Floats far = bits<Floats>(bits<Words>((1.0f - e) / (1.0f + e)) | sign);
  const Floats s = x * x;  // near 0 the quotient cancels, and the series does not
  const Floats near = x + x * s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315 + s * (62.0f / 2835))));
  return size < 0.25f ? near : far;
}
INLINE float tanh_of(float x) { return std::tanh(x); }
INLINE double tanh_of(double x) { return std::tanh(x); }

template <class Real>
INLINE Real canonical(Real x) {
  return x == x ? x : Real(NAN);
}

INLINE float lane_sum(Floats x) {
  float sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += x[i];
  return sum;
}

INLINE float lane_max(Floats x) {
  float top = x[0];
  for (int i = 1; i < kLanes; ++i) top = at_least(top, x[i]);
  return top;
}

// The 16-bit formats convert from and to the upper half of a word, rounding to nearest.
struct BFloat16 {
  static INLINE Floats widen(Words w) { return bits<Floats>(w); }
  static INLINE Words narrow(Floats x) {
    // Only a NaN with a full payload could carry into the sign, and `canonical` lets none in.
    return (bits<Words>(x) + 0x8000u) & 0xffff0000u;
  }
};

struct Float16 {
  static INLINE Floats widen(Words w) {
    const Words size = (w & 0x7fff0000u) >> 3;
    const Words normal = size + (112u << 23);
    const Words tiny = bits<Words>(bits<Floats>(normal + (1u << 23)) - 0x1p-14f);
    const Words wide = size >= (31u << 23) ? size | 0x7f800000u : size < (1u << 23) ? tiny : normal;
    return bits<Floats>(wide | (w & 0x80000000u));
  }
  static INLINE Words narrow(Floats x) {
    const Words size = bits<Words>(x) & 0x7fffffffu;
    const Words normal = (size - (112u << 23) + 0xfffu + ((size >> 13) & 1u)) >> 13;
    const Words tiny = bits<Words>(bits<Floats>(size) + 0.5f) - bits<uint32_t>(0.5f);
    const Words huge = size > 0x7f800000u ? Words{} + 0x7e00u : Words{} + 0x7c00u;
    const Words half = size >= (143u << 23) ? huge : size < (113u << 23) ? tiny : normal;
    return half << 16 | (bits<Words>(x) & 0x80000000u);
  }
};

// kLanes 16-bit elements, in order, to and from the upper halves of words.
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

INLINE Words load_halves(const uint16_t* p) {
  Halves halves;
  std::memcpy(&halves, p, sizeof halves);
  return __builtin_convertvector(halves, Words) << 16;
}

INLINE void store_halves(uint16_t* p, Words words) {
  const Halves halves = __builtin_convertvector(words >> 16, Halves);
  std::memcpy(p, &halves, sizeof halves);
}

// Reads and writes one element, or kStep of them as two vectors in no particular order.
template <class Format>
struct Memory {
  using Element = uint16_t;
  using Real = float;
  static constexpr bool kVectorised = true;
  static INLINE float get(const Element* p) { return Format::widen(Words{} + (uint32_t{*p} << 16))[0]; }
  static INLINE void put(Element* p, float x) { *p = Format::narrow(splat(x))[0] >> 16; }
  static INLINE void load(const Element* p, Floats& even, Floats& odd) {
    Words w;
    std::memcpy(&w, p, sizeof w);
    even = Format::widen(w << 16);
    odd = Format::widen(w & 0xffff0000u);
  }
  static INLINE void store(Element* p, Floats even, Floats odd) {
    const Words w = Format::narrow(even) >> 16 | Format::narrow(odd);
    std::memcpy(p, &w, sizeof w);
  }
};

template <>
struct Memory<float> {
  using Element = float;
  using Real = float;
  static constexpr bool kVectorised = true;
  static INLINE float get(const float* p) { return *p; }
  static INLINE void put(float* p, float x) { *p = x; }
  static INLINE void load(const float* p, Floats& low, Floats& high) {
    std::memcpy(&low, p, sizeof low);
    std::memcpy(&high, p + kLanes, sizeof high);
  }
  static INLINE void store(float* p, Floats low, Floats high) {
    std::memcpy(p, &low, sizeof low);
    std::memcpy(p + kLanes, &high, sizeof high);
  }
};

template <>
struct Memory<double> {
  using Element = double;
  using Real = double;
  static constexpr bool kVectorised = false;  // fp64 is for checking, so it gets libm's accuracy
  static INLINE double get(const double* p) { return *p; }
  static INLINE void put(double* p, double x) { *p = x; }
};

// Reads and writes kLanes elements in their order, so that two formats can meet.
template <class Format>
INLINE Floats load_in_order(Memory<Format>, const uint16_t* p) {
  return Format::widen(load_halves(p));
}

template <class Format>
INLINE void store_in_order(Memory<Format>, uint16_t* p, Floats x) {
  store_halves(p, Format::narrow(x));
}

INLINE Floats load_in_order(Memory<float>, const float* p) {
  Floats x;
  std::memcpy(&x, p, sizeof x);
  return x;
}

INLINE void store_in_order(Memory<float>, float* p, Floats x) { std::memcpy(p, &x, sizeof x); }

// How much of a row is handled in vectors.
template <class M>
int64_t vector_part(int64_t length) {
  return M::kVectorised ? length / kStep * kStep : 0;
}

// Calls `work` with the Memory for an index into FLOAT_DTYPES.
template <class Work>
void with_memory(int32_t dtype, Work work) {
  switch (dtype) {
    case 0: return work(Memory<Float16>{});
    case 1: return work(Memory<BFloat16>{});
    case 2: return work(Memory<float>{});
    case 3: return work(Memory<double>{});
  }
}
