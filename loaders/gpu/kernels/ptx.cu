// Single instructions that CUDA C++ has no header-free name for.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

[[maybe_unused]] constexpr int WARP = 32;
[[maybe_unused]] constexpr u32 WHOLE_WARP = 0xffffffff;

// Packed weights are read once, so by default they leave L1 to the activations.
#ifndef WEIGHT_CACHE
#define WEIGHT_CACHE ".L1::no_allocate"
#endif

// Inline PTX, because NVRTC splits some vector reads into 32-bit loads.
template <int WORDS>
DEVICE void load_weights(const u8* from, u32* to) {
  if constexpr (WORDS == 4) {
    asm volatile("ld.global.nc" WEIGHT_CACHE ".v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));
  } else if constexpr (WORDS == 2) {
    asm volatile("ld.global.nc" WEIGHT_CACHE ".v2.u32 {%0,%1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1]) : "l"(from));
  } else {
    asm volatile("ld.global.nc" WEIGHT_CACHE ".u32 %0, [%1];" : "=r"(to[0]) : "l"(from));
  }
}

// For bytes that will be read again soon. An address only ALIGNED to 2 takes 2-byte loads.
template <int BYTES, int ALIGNED = BYTES>
DEVICE void load_cached(const u8* from, u32* to) {
  if constexpr (BYTES == 2 || ALIGNED < BYTES) {
    UNROLL for (int i = 0; i < BYTES / 2; i++) {
      u32 half;
      asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(half) : "l"(from + 2 * i));
      to[i / 2] = i % 2 ? __byte_perm(to[i / 2], half, 0x5410) : half;
    }
  } else if constexpr (BYTES == 16) {
    asm volatile("ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));
  } else if constexpr (BYTES == 8) {
    asm volatile("ld.global.nc.v2.u32 {%0,%1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
  } else {
    asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(to[0]) : "l"(from));
  }
}

// (a & mask) | b in one instruction; left alone, the compiler spends two on the constants.
DEVICE u32 and_or(u32 a, u32 mask, u32 b) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

DEVICE u32 byte_of(u32 word, int index) { return (word >> 8 * index) & 0xff; }

// Moves bit `from` to bit `to`, and the other bits with it.
DEVICE u32 move_bit(u32 word, int from, int to) {
  return from > to ? word >> (from - to) : word << (to - from);
}
