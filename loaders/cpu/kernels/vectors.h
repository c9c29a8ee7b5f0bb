// Vectors of 32-bit elements, as wide as the CPU's registers. They are the compiler's own vector
// types, so only a few operations need a line for each instruction set.

#include "system.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define NO_INLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 64")
#define NO_UNROLL _Pragma("GCC unroll 1")

// X86(name) is the intrinsic of that name for the width in use.
#if defined(__AVX512BW__)
constexpr int LANES = 16;
using Native = __m512i;
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int LANES = 8;
using Native = __m256i;
#define X86(name) _mm256_##name
#else
constexpr int LANES = 4;
#endif

template <class Element, int COUNT = LANES>
struct VectorOf {
  typedef Element Type __attribute__((vector_size(COUNT * sizeof(Element))));
};

template <class Element, int COUNT = LANES>
using Vector = typename VectorOf<Element, COUNT>::Type;

using Word = Vector<u32>;
using Ints = Vector<int>;
using Real = Vector<float>;
using Four = Vector<float, 4>;

constexpr float INFINITE = __builtin_inff();

template <class T>
INLINE constexpr T min(T a, T b) { return a < b ? a : b; }

template <class T>
INLINE constexpr T max(T a, T b) { return a > b ? a : b; }

INLINE constexpr i64 ceil_div(i64 count, i64 unit) { return (count + unit - 1) / unit; }
INLINE constexpr i64 round_up(i64 count, i64 unit) { return ceil_div(count, unit) * unit; }

template <class T>
INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) { __builtin_memcpy(to, &value, sizeof value); }

// The first `count` floats, where those are fewer than a vector. The other lanes are zero.
INLINE Real load_some(const float* from, i64 count) {
  if (count >= LANES) return load<Real>(from);
  Real values{};
  for (int lane = 0; lane < count; lane++) values[lane] = from[lane];
  return values;
}

INLINE void store_some(float* to, Real values, i64 count) {
  if (count >= LANES) return store(to, values);
  for (int lane = 0; lane < count; lane++) to[lane] = values[lane];
}

// Calls body(first, left) for each vector of `count` floats. `left` is for load_some and store_some,
// which then need no check but in the last.
template <class Body>
INLINE void for_vectors(i64 count, const Body& body) {
  i64 first = 0;
  for (; first + LANES <= count; first += LANES) body(first, LANES);
  if (first < count) body(first, count - first);
}

// Subtracting zero, unlike adding it, changes no float, so it costs no instruction.
INLINE Real splat(float value) { return value - Real{}; }
INLINE Word splat(u32 value) { return value - Word{}; }

// The four bytes at `from`, in each lane.
INLINE Word broadcast(const void* from) { return Word(splat(load<float>(from))); }

INLINE Real to_real(Ints values) { return __builtin_convertvector(values, Real); }

// a * b + c. The compiler is told to fuse nothing itself, so that it rounds alike in every loop.
INLINE Real multiply_add(Real a, Real b, Real c) {
#if defined(__AVX2__)
  return X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// From memory into the L2 cache, and from there into the L1 cache.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }
INLINE void prefetch_near(const void* address) { __builtin_prefetch(address, 0, 3); }

// For bytes that are read once. On AMD's CPUs, a non-temporal prefetch holds a line in the L2 cache
// without pushing out what the next step needs. On Intel's, it would hold it in the L1 cache alone.
//
// prefetch_stream is for a loop that computes on memory in order. A CPU drops prefetches while memory
// is slow to answer, and a load that then misses holds up all the work after it. So each line is
// asked for more than once.
#if defined(AMD_CPU)
INLINE void prefetch_once(const void* address) { __builtin_prefetch(address, 0, 0); }

INLINE void prefetch_stream(const u8* address) {
  prefetch_once(address + 12288);
  prefetch_once(address + 6144);
  prefetch_once(address + 1536);
}
#else
INLINE void prefetch_once(const void* address) { prefetch(address); }

INLINE void prefetch_stream(const u8* address) {
  prefetch(address + 8192);
  prefetch_near(address + 2048);
}
#endif

// Keeps the compiler from moving the work for `values` past this point. It costs no instruction.
template <class AnyVector>
INLINE AnyVector computed_here(AnyVector values) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(values));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(values));
#endif
  return values;
}

// For sums that are to stay in registers. GCC clears an array that is given `= {}` in memory, in
// pieces that are too small for a later load to be forwarded from.
template <class AnyVector, int ROWS, int COLS>
INLINE void clear(AnyVector (&vectors)[ROWS][COLS]) {
  UNROLL for (int i = 0; i < ROWS * COLS; i++) vectors[i / COLS][i % COLS] = AnyVector{};
}

// The compiler then knows nothing of the value, so it reuses nothing that it computed from it.
template <class T>
INLINE void hide_from_compiler(T& value) { asm volatile("" : "+r"(value)); }

// A loop that stays one. GCC unrolls a short one despite a pragma, and a long body then no longer
// fits the CPU's cache of decoded instructions.
template <class Body>
INLINE void for_rolled(int count, const Body& body) {
  hide_from_compiler(count);
  NO_UNROLL for (int index = 0; index < count; index++) body(index);
}

// A loop counter that is a constant in the loop's body, and so can be a template argument.
template <int N>
struct Constant {
  constexpr operator int() const { return N; }
};

template <int... INDICES>
struct Indices {
  template <class Body>
  static INLINE void call(const Body& body) { (body(Constant<INDICES>{}), ...); }
};

template <int FIRST, int END, int... LATER>
struct IndicesFrom : IndicesFrom<FIRST, END - 1, END - 1, LATER...> {};

template <int FIRST, int... LATER>
struct IndicesFrom<FIRST, FIRST, LATER...> : Indices<LATER...> {};

template <int END, int FIRST = 0, class Body>
INLINE void for_constants(const Body& body) { IndicesFrom<FIRST, END>::call(body); }

// Lane i of the result is element SOURCE(i) of `a` followed by `b`. The lanes move as floats, for
// which x86 has more shuffles.
template <int (&SOURCE)(int), int... INDICES>
INLINE Word shuffle(Word a, Word b) {
  if constexpr (sizeof...(INDICES) < LANES) {
    return shuffle<SOURCE, INDICES..., SOURCE(sizeof...(INDICES))>(a, b);
  } else {
#if defined(__clang__)
    return Word(__builtin_shufflevector(Real(a), Real(b), INDICES...));
#else
    return Word(__builtin_shuffle(Real(a), Real(b), Ints{INDICES...}));
#endif
  }
}

template <int DISTANCE>
constexpr int lane_at_distance(int lane) { return lane ^ DISTANCE; }

// Combines each lane with the one half a vector away, then a quarter, and so on.
template <int DISTANCE = LANES / 2, class Combine>
INLINE float reduce_lanes(Real values, const Combine& combine) {
  if constexpr (DISTANCE == 0) {
    return values[0];
  } else {
    const Real others = Real(shuffle<lane_at_distance<DISTANCE>>(Word(values), Word(values)));
    return reduce_lanes<DISTANCE / 2>(combine(values, others), combine);
  }
}

INLINE float sum_of_lanes(Real values) {
  return reduce_lanes(values, [](Real a, Real b) INLINED { return a + b; });
}

// Of two vectors, the first or the second half of each WIDTH lanes.
template <int WIDTH, int HALF>
constexpr int halves_of(int lane) { return lane / (WIDTH / 2) * WIDTH + lane % (WIDTH / 2) + HALF * WIDTH / 2; }

// Adds the second half of each WIDTH lanes to the first. The sums of `a` are followed by those of `b`.
template <int WIDTH>
INLINE Real fold(Real a, Real b) {
  return Real(shuffle<halves_of<WIDTH, 0>>(Word(a), Word(b))) + Real(shuffle<halves_of<WIDTH, 1>>(Word(a), Word(b)));
}

// What sum_of_lanes gives for each vector, in fewer steps.
INLINE Four sums_of_lanes(const Real (&vectors)[4]) {
  Real sums = fold<LANES / 2>(fold<LANES>(vectors[0], vectors[1]), fold<LANES>(vectors[2], vectors[3]));
  if constexpr (LANES >= 16) sums = fold<4>(sums, sums);
  if constexpr (LANES >= 8) sums = fold<2>(sums, sums);
  return Four{sums[0], sums[1], sums[2], sums[3]};
}

INLINE float max_of_lanes(Real values) {
  return reduce_lanes(values, [](Real a, Real b) INLINED { return max(a, b); });
}

// Stores 32 integers, each of which fits a byte.
INLINE void store_as_bytes(i8* to, const Ints (&numbers)[32 / LANES]) {
#if defined(__AVX2__) && !defined(__AVX512BW__)
  // These instructions work within each 16 bytes, so the words end up out of order.
  const Native low = _mm256_packs_epi32(Native(numbers[0]), Native(numbers[1]));
  const Native high = _mm256_packs_epi32(Native(numbers[2]), Native(numbers[3]));
  store(to, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), Native(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
#else
  UNROLL for (int i = 0; i < 32 / LANES; i++) store(to + i * LANES, __builtin_convertvector(numbers[i], Vector<i8>));
#endif
}

// Loads one narrow integer for each lane.
template <class Narrow>
INLINE Word load_widened(const void* from) {
#if defined(__AVX512BW__)
  return Word(sizeof(Narrow) == 1 ? _mm512_cvtepu8_epi32(load<__m128i>(from))
                                  : _mm512_cvtepu16_epi32(load<__m256i>(from)));
#elif defined(__AVX2__)
  return Word(sizeof(Narrow) == 1 ? _mm256_cvtepu8_epi32(__m128i{load<i64>(from)})
                                  : _mm256_cvtepu16_epi32(load<__m128i>(from)));
#else
  return __builtin_convertvector(load<Vector<Narrow>>(from), Word);
#endif
}
