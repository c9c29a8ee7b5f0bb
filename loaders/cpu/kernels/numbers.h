// The floating-point formats in memory, each with a load that gives a vector of float32.

#include "vectors.h"

struct Float32 {
  using Stored = float;
  static INLINE Real load_vector(const void* from) { return load<Real>(from); }
  static INLINE void store_vector(void* to, Real values) { store(to, values); }
};

struct BFloat16 {
  using Stored = u16;
  static INLINE Real load_vector(const void* from) { return Real(load_widened<u16>(from) << 16); }
};

struct Float16 {
  using Stored = u16;
  using Halves = Vector<u16>;

  static INLINE Real load_vector(const void* from) { return from_halves(load<Halves>(from)); }
  static INLINE void store_vector(void* to, Real values) { store(to, to_halves(values)); }

  // The low or the high 16 bits of each lane.
  static INLINE Real widen(Word pairs, int index) {
    const Word bits = index ? pairs >> 16 : pairs & 0xffff;
#if defined(__AVX2__) && !defined(__AVX512BW__)
    const __m128i upper = _mm256_extracti128_si256(Native(bits), 1);
    return from_halves(Halves(_mm_packus_epi32(_mm256_castsi256_si128(Native(bits)), upper)));
#else
    return from_halves(__builtin_convertvector(bits, Halves));
#endif
  }

  static INLINE Real from_halves(Halves halves) {
#if defined(__AVX512BW__)
    return _mm512_cvtph_ps(__m256i(halves));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(__m128i(halves));
#elif defined(__aarch64__)
    return vcvt_f32_f16(float16x4_t(halves));
#else
    const Word bits = __builtin_convertvector(halves, Word), size = bits & 0x7fff;
    const Word subnormal = Word(to_real(Ints(size)) * 0x1p-24f);
    const Word normal = (size << 13) + (size < 0x7c00 ? splat(112u << 23) : splat(224u << 23));
    return Real((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
  }

  // Rounds to the nearest, and ties to even.
  static INLINE Halves to_halves(Real values) {
#if defined(__AVX2__)
    return Halves(X86(cvtps_ph)(values, 0));
#elif defined(__aarch64__)
    return Halves(vcvt_f16_f32(values));
#else
    // Beside 0.5, a float32 has the same last place as a subnormal float16.
    const Word size = Word(values) & 0x7fffffff, subnormal = Word(Real(size) + 0.5f) & 0xffff;
    const Word normal = min((size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13, splat(0x7c00u));
    const Word half = size > 0x7f800000 ? splat(0x7e00u) : size < 113u << 23 ? subnormal : normal;
    return __builtin_convertvector(half | (Word(values) >> 16 & 0x8000), Halves);
#endif
  }
};

// E4M3. With its exponent and mantissa at the same places in a float16, it is 256 times too small.
struct Float8 {
  using Stored = u8;

  static INLINE Real load_vector(const void* from) {
    // Widening leaves the sign in the exponent's top bit too. The addition flips that bit only for
    // NaN, whose other bits are all set, so the xor leaves it set only there.
    const auto bits = __builtin_convertvector(load<Vector<i8>>(from), Float16::Halves) << 7;
    return Float16::from_halves(bits ^ (bits + 0x80 & 0x4000)) * 256;
  }
};

// In the KV cache, each key and each value is multiplied by a power of two of its own.
struct ScaledFloat16 : Float16 {};

// Adding this to a float of under 2^22 rounds it to an integer, which its lowest bits then hold.
constexpr float ROUNDER = 0x1.8p23f;

// Turns each x into e^x, within 2e-7. A result that would be subnormal is 0, and NaN stays NaN.
template <int N>
INLINE void exponentials(Real (&x)[N]) {
  Real shifted[N], rest[N], sums[N];
  UNROLL for (int n = 0; n < N; n++) shifted[n] = multiply_add(x[n], splat(1.44269504f), splat(ROUNDER));
  UNROLL for (int n = 0; n < N; n++) {
    const Real power = shifted[n] - ROUNDER;
    // ln 2 in two parts, of which the first multiplies exactly.
    rest[n] = multiply_add(power, splat(2.12194440e-4f), multiply_add(power, splat(-0.693359375f), x[n]));
    sums[n] = splat(1 / 5040.f);
  }
  constexpr float TAYLOR[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1, 1};
  UNROLL for (float coefficient : TAYLOR) {
    UNROLL for (int n = 0; n < N; n++) sums[n] = multiply_add(sums[n], rest[n], splat(coefficient));
  }
  UNROLL for (int n = 0; n < N; n++) {
    const Real result = sums[n] * Real((Word(shifted[n]) + 127) << 23);
    x[n] = x[n] < -87.f ? Real{} : x[n] > 88.f ? splat(INFINITE) : result;
  }
}

INLINE Real exponential(Real x) {
  Real one[] = {x};
  exponentials(one);
  return one[0];
}

// Magnitudes are compared as integers, so that NaN is the largest of all.
INLINE float largest_magnitude(const float* x, i64 count) {
  int largest = 0;
  for (i64 i = 0; i < count; i++) largest = max(largest, load<int>(x + i) & 0x7fffffff);
  return load<float>(&largest);
}

// The float with this biased exponent, from 1 to 254, and no mantissa.
INLINE float power_of_two(u32 exponent) {
  const u32 bits = exponent << 23;
  return load<float>(&bits);
}

INLINE float dot_product(const float* a, const float* b, i64 count) {
  Real sums{};
  for (i64 i = 0; i < count; i += LANES) sums = multiply_add(load_some(a + i, count - i), load_some(b + i, count - i), sums);
  return sum_of_lanes(sums);
}

// One over the root mean square of x - mean.
INLINE float inverse_rms(const float* x, float mean, float epsilon, i64 count) {
  Real squares{};
  i64 i = 0;
  for (; i + LANES <= count; i += LANES) {
    const Real values = load<Real>(x + i) - mean;
    squares = multiply_add(values, values, squares);
  }
  float total = sum_of_lanes(squares);
  for (; i < count; i++) total += (x[i] - mean) * (x[i] - mean);
  return 1 / __builtin_sqrtf(total / count + epsilon);
}

// RMSNorm. `to` may be `x`.
INLINE void rms_norm(const float* x, const float* weights, float epsilon, i64 count, float* to) {
  const float factor = inverse_rms(x, 0, epsilon, count);
  for (i64 i = 0; i < count; i++) to[i] = x[i] * factor * weights[i];
}
