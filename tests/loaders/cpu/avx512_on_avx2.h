// The AVX-512 intrinsics that the kernels use, made of AVX2's, so that more CPUs can run that code.

#include <immintrin.h>

#define __AVX512BW__ 1

union Wide {
  __m512i all;
  __m512 floats;
  __m256i halves[2];
  __m256 float_halves[2];
  __m128i quarters[4];
  int words[16];
  unsigned short shorts[32];
  signed char signed_bytes[64];
  unsigned char bytes[64];
};

#define SHIM __attribute__((noinline, unused)) static
#define EACH_HALF for (int i = 0; i < 2; i++)
#define BY_HALVES(name)                                                   \
  SHIM __m512i shim_##name(__m512i a, __m512i b) {                        \
    Wide x{a}, y{b};                                                      \
    EACH_HALF x.halves[i] = _mm256_##name(x.halves[i], y.halves[i]);      \
    return x.all;                                                         \
  }

BY_HALVES(madd_epi16)
BY_HALVES(maddubs_epi16)
BY_HALVES(shuffle_epi8)

SHIM __m512 shim_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  Wide x{__m512i(a)}, y{__m512i(b)}, z{__m512i(c)};
  EACH_HALF x.float_halves[i] = _mm256_fmadd_ps(x.float_halves[i], y.float_halves[i], z.float_halves[i]);
  return x.floats;
}

SHIM __m512i shim_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  Wide total{sums}, x{a}, y{b};
  for (int i = 0; i < 64; i++) total.words[i / 4] += x.bytes[i] * y.signed_bytes[i];
  return total.all;
}

SHIM __m512i shim_inserti32x4(__m512i a, __m128i quarter, int index) {
  Wide x{a};
  x.quarters[index] = quarter;
  return x.all;
}

SHIM __m512i shim_castsi128_si512(__m128i quarter) { return shim_inserti32x4(__m512i{}, quarter, 0); }

SHIM __m512i shim_cvtepu8_epi32(__m128i bytes) {
  Wide from{shim_castsi128_si512(bytes)}, to;
  for (int i = 0; i < 16; i++) to.words[i] = from.bytes[i];
  return to.all;
}

SHIM __m512i shim_cvtepu16_epi32(__m256i shorts) {
  Wide from, to;
  from.halves[0] = shorts;
  EACH_HALF to.halves[i] = _mm256_cvtepu16_epi32(from.quarters[i]);
  return to.all;
}

SHIM __m512 shim_cvtph_ps(__m256i shorts) {
  Wide from, to;
  from.halves[0] = shorts;
  EACH_HALF to.float_halves[i] = _mm256_cvtph_ps(from.quarters[i]);
  return to.floats;
}

SHIM __m256i shim_cvtps_ph(__m512 numbers, int) {
  Wide from{__m512i(numbers)}, to;
  EACH_HALF to.quarters[i] = _mm256_cvtps_ph(from.float_halves[i], 0);
  return to.halves[0];
}

SHIM __m512i shim_permutex2var_epi16(__m512i a, __m512i places, __m512i b) {
  Wide sources[] = {{a}, {b}}, from{places}, to;
  for (int i = 0; i < 32; i++) to.shorts[i] = sources[from.shorts[i] / 32 % 2].shorts[from.shorts[i] % 32];
  return to.all;
}

SHIM __m512i shim_cvtne2ps_pbh(__m512 high, __m512 low) {
  Wide sources[] = {{__m512i(low)}, {__m512i(high)}}, to;
  for (int i = 0; i < 32; i++) {
    const unsigned bits = sources[i / 16].words[i % 16];
    to.shorts[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return to.all;
}

SHIM __m512 shim_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  const __v16si x = __v16si(a), y = __v16si(b);
  return sums + __m512(x & -0x10000) * __m512(y & -0x10000) + __m512(x << 16) * __m512(y << 16);
}
