// The floating-point types of activations and results. A `pair` is two 16-bit values in a word.

// Only weights can be FLOAT8_E4M3.
enum class Dtype : int { FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3 };

struct Float32 {
  static constexpr int BYTES = 4;
};

struct Float16 {
  static constexpr int BYTES = 2;

  static DEVICE float widen(u32 pair, int index) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(pair >> 16 * index)));
    return value;
  }

  static DEVICE u32 narrow(float first, float second) {
    u32 pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
#else
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair) : "f"(first), "f"(second));
#endif
    return pair;
  }

  // sum += a @ b on tensor cores, for fragments of 16 x 16 and 16 x 8 numbers.
  static DEVICE void mma(float (&sum)[4], const u32 (&a)[4], const u32* b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
    UNROLL for (int half = 0; half < 2; half++) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
          "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
          : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
    }
#endif
  }
};

struct BFloat16 {
  static constexpr int BYTES = 2;

  static DEVICE float widen(u32 pair, int index) {
    return __uint_as_float(index ? pair & 0xffff0000 : pair << 16);
  }

  static DEVICE u32 narrow(float first, float second) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
#else
    return round_to_even(first) | round_to_even(second) << 16;
#endif
  }

  static DEVICE u32 round_to_even(float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }

  static DEVICE void mma(float (&sum)[4], const u32 (&a)[4], const u32* b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
};

DEVICE float not_a_number() { return __uint_as_float(0x7fffffff); }

DEVICE float load_number(const void* array, Dtype dtype, i64 index) {
  if (dtype == Dtype::FLOAT32) return static_cast<const float*>(array)[index];
  const u32 bits = static_cast<const u16*>(array)[index];
  return dtype == Dtype::FLOAT16 ? Float16::widen(bits, 0) : BFloat16::widen(bits, 0);
}

// Bytes 1 and 3 are E4M3 numbers, and the others zero. Returns them as a pair of float16, exactly.
DEVICE u32 widen_e4m3(u32 bytes) {
  // One place lower, an exponent and a mantissa make a float16 that is 256 times too small.
  const u32 sizes = bytes >> 1 & 0x3f803f80;
  // Only NaN has all those bits set, and so carries into the exponent's top bit.
  u32 pair = (bytes & 0x80008000) | sizes | (sizes + 0x00800080 & 0x40004000);
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x5c005c00), "r"(0x80008000));
  return pair;
}

DEVICE float load_weight(const void* array, Dtype dtype, i64 index) {
  if (dtype != Dtype::FLOAT8_E4M3) return load_number(array, dtype, index);
  return Float16::widen(widen_e4m3(u32(static_cast<const u8*>(array)[index]) << 8), 0);
}

DEVICE void store_number(void* array, Dtype dtype, i64 index, float value) {
  if (dtype == Dtype::FLOAT32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<u16*>(array)[index] =
        dtype == Dtype::FLOAT16 ? Float16::narrow(value, 0) : BFloat16::narrow(value, 0);
  }
}

// Row indices from the caller, as 4- or 8-byte integers. If `ids` is null, item i is row i.
struct RowIds {
  const void* ids;
  i64 id_bytes;

  DEVICE i64 operator[](i64 item) const {
    if (ids == nullptr) return item;
    return id_bytes == 8 ? static_cast<const i64*>(ids)[item] : static_cast<const int*>(ids)[item];
  }
};
