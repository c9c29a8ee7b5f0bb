// Wrappers for PTX instructions that CUDA C++ cannot express without headers.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define CONSTANT_TABLE __device__ __align__(8) constexpr
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

[[maybe_unused]] constexpr int WARP = 32;
[[maybe_unused]] constexpr u32 WHOLE_WARP = 0xffffffff;

// Packed weights are read only once, so these loads skip L1 and leave it to the activations. They
// are inline PTX because NVRTC splits some vector reads into 32-bit loads.
template <int WORDS>
DEVICE void load_weights(const u8* from, u32* to) {
  if constexpr (WORDS == 4) {
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));
  } else if constexpr (WORDS == 2) {
    asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0,%1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1]) : "l"(from));
  } else {
    asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(to[0]) : "l"(from));
  }
}

// Loads through L1, for bytes that will be read again soon. It takes several loads if the address's
// alignment, ALIGNED, is less than BYTES.
template <int BYTES, int ALIGNED = BYTES>
DEVICE void load_cached(const u8* from, u32* to) {
  if constexpr (ALIGNED < BYTES) {
    UNROLL for (int at = 0; at < BYTES; at += ALIGNED) {
      u32 part[(ALIGNED + 3) / 4];
      load_cached<ALIGNED>(from + at, ALIGNED < 4 ? part : to + at / 4);
      if constexpr (ALIGNED == 2) to[at / 4] = at % 4 ? __byte_perm(to[at / 4], part[0], 0x5410) : part[0];
      if constexpr (ALIGNED == 1) to[at / 4] = at % 4 ? to[at / 4] + (part[0] << at % 4 * 8) : part[0];
    }
  } else if constexpr (BYTES == 1) {
    asm volatile("ld.global.nc.u8 %0, [%1];" : "=r"(to[0]) : "l"(from));
  } else if constexpr (BYTES == 2) {
    asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(to[0]) : "l"(from));
  } else if constexpr (BYTES == 16) {
    asm volatile("ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));
  } else if constexpr (BYTES == 8) {
    asm volatile("ld.global.nc.v2.u32 {%0,%1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
  } else {
    asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(to[0]) : "l"(from));
  }
}

// Returns a shared-memory address that the compiler must keep in a register. It would otherwise
// recompute it at every use, from the thread's and the cluster's indices.
DEVICE u32 shared_address(const u8* pointer) {
  u32 address = __cvta_generic_to_shared(pointer);
  asm volatile("" : "+r"(address));
  return address;
}

template <int WORDS>
DEVICE void load_shared(u32 from, u32* to) {
  if constexpr (WORDS == 4) {
    asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(from));
  } else if constexpr (WORDS == 2) {
    asm volatile("ld.shared.v2.u32 {%0,%1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "r"(from));
  } else {
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(to[0]) : "r"(from));
  }
}

// An asynchronous copy from global to shared memory, on sm_80 and later. Only a 16-byte copy can
// bypass L1. `wanted` is a predicate because that is cheaper than a branch.
template <int BYTES>
DEVICE void copy_async(u32 to, const u8* from, bool wanted) {
  if constexpr (BYTES == 16) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}"
                 ::"r"(to), "l"(from), "r"(int(wanted)));
  } else {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 8;}"
                 ::"r"(to), "l"(from), "r"(int(wanted)));
  }
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

template <int NEWEST_GROUPS>
DEVICE void wait_for_all_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(NEWEST_GROUPS) : "memory");
}

DEVICE float sum_in_warp(float value) {
  UNROLL for (int distance = WARP / 2; distance; distance /= 2) {
    value += __shfl_xor_sync(WHOLE_WARP, value, distance);
  }
  return value;
}

// (a & mask) | b in one instruction; left alone, the compiler spends two on the constants.
DEVICE u32 and_or(u32 a, u32 mask, u32 b) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

// __byte_perm, for selectors whose top bits are known to be clear.
DEVICE u32 permute(u32 low, u32 high, u32 selectors) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

// CuPy compiles with subnormals flushed to zero, so a plain `*` would lose them.
DEVICE float multiply_with_subnormals(float a, float b) {
  float product;
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(product) : "f"(a), "f"(b));
  return product;
}

DEVICE void prefetch(const u8* from) { asm volatile("prefetch.global.L1 [%0];" ::"l"(from)); }

DEVICE u32 byte_of(u32 word, int index) { return (word >> 8 * index) & 0xff; }
