// Weights are the A operand of an mma and tokens the B operand. Up to 16 tokens, only the integer
// codes enter the tensor cores, so products are exact, and each group's sum is scaled in fp32.
// That scaling grows with the tokens, so for more of them the weights are rounded to 16 bits.

// How byte codes become mma operands, for each type of activation.
template <class Activation>
struct Operands;

template <>
struct Operands<Float16> {
  // A byte is its own fp16 subnormal, worth 2^-24 a unit, with no bias to take out again.
  static constexpr float BYTE_UNIT = 1.0f / (1 << 24);

  // Tensor cores do not normalise subnormals, so a code at the top of its byte keeps more bits.
  template <int BITS, int ZERO>
  static constexpr int SHIFT = ZERO == 0 && BITS == 4 ? 4 : 0;

  template <int BITS, int ZERO>
  static constexpr float UNIT = ZERO ? 1 : BYTE_UNIT * (1 << SHIFT<BITS, ZERO>);

  // `select` is a byte permutation that puts two codes in bytes 0 and 2, and byte 4 elsewhere.
  template <int BITS, int ZERO>
  static DEVICE u32 pair(u32 codes, u32 select) {
    if constexpr (ZERO == 0) return __byte_perm(codes << SHIFT<BITS, ZERO>, 0, select);
    u32 centred;  // 0x6400 is 1024, whose last place is worth 1.
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(centred)
        : "r"(__byte_perm(codes, 0x64, select)), "r"((0x6400 + ZERO) * 0x10001));
    return centred;
  }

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

// bf16 subnormals would underflow fp32, so codes are added to 128 (0x4300) and it is taken off.
template <>
struct Operands<BFloat16> {
  template <int BITS, int ZERO>
  static constexpr float UNIT = 1;

  template <int BITS, int ZERO>
  static DEVICE u32 pair(u32 codes, u32 select) {
    constexpr u32 ONE = 0x3f803f80, MINUS_128 = 0xc300c300;
    u32 biased = __byte_perm(codes, 0x4343, select), bias = MINUS_128 + ZERO * 0x10001;
    if constexpr (BITS == 8) {
      // Only 7 bits fit. The eighth decides whether 128 is taken off, or 256.
      bias = and_or(~biased, 0x00800080, MINUS_128);
      biased &= 0xff7fff7f;
    }
    u32 centred;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(centred) : "r"(biased), "r"(ONE), "r"(bias));
    return centred;
  }

  static DEVICE void mma(float (&sum)[4], const u32 (&a)[4], const u32* b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
};

template <class BlockType, class Activation, int TOKEN_COUNT, int WARP_LIMIT>
struct TensorCoreEngine {
  using Block = BlockType;
  using Ops = Operands<Activation>;
  static constexpr int TOKENS = TOKEN_COUNT, MAX_WARPS = WARP_LIMIT, OCTETS = TOKENS / 8;
  static constexpr int MIN_BITS = 6;
  static constexpr bool EXACT = TOKENS <= 16;
  static constexpr float UNIT = EXACT ? Ops::template UNIT<Block::BITS, Block::ZERO> : 1;

  // [octet of tokens][2 * row + token of the lane's two], in units of UNIT.
  float sums[OCTETS][4] = {};
  const u8* x[OCTETS];

  DEVICE TensorCoreEngine(const Product& product, int first_token) {
    const int lane = threadIdx.x, column = QuadLanes::column<Block::RUN>(lane, 0);
    UNROLL for (int n = 0; n < OCTETS; n++) {
      x[n] = activations_of<Block>(product, first_token + 8 * n + lane / 4, column);
    }
  }

  DEVICE void advance(u32 blocks) {
    UNROLL for (int n = 0; n < OCTETS; n++) x[n] += blocks * 2 * Block::COLS;
  }

  DEVICE void multiply(const Block& block) {
    float min_sums[OCTETS][4] = {};
    UNROLL for (int strip = 0; strip < Block::COLS / 32; strip++) {
      if (EXACT && strip == 4 && never(strip)) break;
      if constexpr (EXACT) {
        multiply_codes(block, strip, min_sums);
      } else {
        multiply_rounded(block, strip);
      }
    }
    if constexpr (EXACT && Block::HAS_MIN) {
      constexpr float RATIO = Ops::template UNIT<MIN_BITS, 0> / UNIT;
      UNROLL for (int n = 0; n < OCTETS; n++) {
        add_scaled(sums[n], min_sums[n], block.dmin(0) * (-1 / RATIO), block.dmin(1) * (-1 / RATIO));
      }
    }
  }

  DEVICE void multiply_rounded(const Block& block, int strip) {
    u32 weights[2][4];
    UNROLL for (int word = 0; word < 2; word++) {
      UNROLL for (int i = 0; i < 4; i++) {
        const int row = i % 2, first = i / 2 * 2;
        const GroupDecoder<Block> decoder(block, row, group_of<Block>(strip, word));
        const u32 codes = block.codes(row, strip, word);
        weights[word][i] =
            Activation::narrow(decoder.weight(codes, first), decoder.weight(codes, first + 1));
      }
    }
    UNROLL for (int n = 0; n < OCTETS; n++) {
      u32 pairs[4];
      load_strip_activations<Block>(x[n], strip, pairs);
      UNROLL for (int word = 0; word < 2; word++) Ops::mma(sums[n], weights[word], pairs + 2 * word);
    }
  }

  DEVICE void multiply_codes(const Block& block, int strip, float (&min_sums)[OCTETS][4]) {
    u32 codes[2][4], mins[4];
    UNROLL for (int i = 0; i < 4; i++) {
      const int row = i % 2;
      UNROLL for (int word = 0; word < 2; word++) {
        codes[word][i] = Ops::template pair<Block::BITS, Block::ZERO>(
            block.codes(row, strip, word), i < 2 ? 0x4140 : 0x4342);
      }
      // A second mma, with the min in every column, spares a pass to sum the activations.
      if constexpr (Block::HAS_MIN) {
        // Bytes 4 and 5 act alike, but equal selectors would be merged and then copied apart.
        const u32 twice = (i < 2 ? 0x4040 : 0x5050) + 0x101 * (strip % 4);
        mins[i] = Ops::template pair<MIN_BITS, 0>(block.four_mins(row, strip), twice);
      }
    }
    constexpr int GROUP_WORDS = Block::GROUP / 16;
    UNROLL for (int n = 0; n < OCTETS; n++) {
      u32 pairs[4];
      load_strip_activations<Block>(x[n], strip, pairs);
      UNROLL for (int first = 0; first < 2; first += GROUP_WORDS) {
        float group_sum[4] = {};
        UNROLL for (int word = first; word < first + GROUP_WORDS; word++) {
          Ops::mma(group_sum, codes[word], pairs + 2 * word);
          if constexpr (Block::HAS_MIN) Ops::mma(min_sums[n], mins, pairs + 2 * word);
        }
        const int group = group_of<Block>(strip, first);
        add_scaled(sums[n], group_sum, block.scale(0, group), block.scale(1, group));
      }
    }
  }

  static DEVICE void add_scaled(float (&sum)[4], const float (&part)[4], float upper, float lower) {
    UNROLL for (int i = 0; i < 4; i++) sum[i] = fmaf(part[i], i < 2 ? upper : lower, sum[i]);
  }

  template <int WIDTH>
  DEVICE void store(float (&to)[TOKENS][WIDTH]) const {
    const int lane = threadIdx.x;
    UNROLL for (int n = 0; n < OCTETS; n++) {
      UNROLL for (int i = 0; i < 4; i++) {
        to[8 * n + 2 * (lane % 4) + i % 2][QuadLanes::row(lane, i / 2)] = sums[n][i] * (1 / UNIT);
      }
    }
  }
};
