// The tensor-core matmul engine. Weights are the A operand of an mma and tokens the B operand. Up
// to 16 tokens, only the integer codes enter the tensor cores, so products are exact, and each
// group's sum is scaled in fp32. The cost of that scaling grows with the tokens, so for more of
// them the weights are dequantized and rounded to 16 bits first.

// How byte codes become mma operands, for each type of activation.
template <class Activation>
struct Operands;

template <>
struct Operands<Float16> : Float16 {
  static constexpr u32 ONES = 0x3c003c00;
  // A byte b, read as fp16, is the subnormal b * 2^-24, so there is no bias to subtract.
  static constexpr float BYTE_UNIT = 1.0f / (1 << 24);

  // Tensor cores do not normalise subnormals, so a code at the top of its byte keeps more bits.
  template <int BITS, int ZERO>
  static constexpr int SHIFT = ZERO == 0 && BITS <= 4 ? 8 - BITS : 0;

  template <int BITS, int ZERO>
  static constexpr float UNIT = ZERO ? 1 : BYTE_UNIT * (1 << SHIFT<BITS, ZERO>);

  // `select` is a byte permutation that puts two codes in bytes 0 and 2, and byte 4 elsewhere.
  template <int BITS, int ZERO>
  static DEVICE u32 pair(u32 codes, u32 select) {
    if constexpr (ZERO == 0) return __byte_perm(codes << SHIFT<BITS, ZERO>, 0, select);
    u32 centred;  // 0x6400 is 1024 in fp16, whose ulp is 1.
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(centred)
        : "r"(__byte_perm(codes, 0x64, select)), "r"((0x6400 + ZERO) * 0x10001));
    return centred;
  }
};

// bf16 subnormals would underflow fp32, so a code goes into the mantissa of 128 (0x4300), and 128
// is then subtracted.
template <>
struct Operands<BFloat16> : BFloat16 {
  static constexpr u32 ONES = 0x3f803f80;

  template <int BITS, int ZERO>
  static constexpr float UNIT = 1;

  template <int BITS, int ZERO>
  static DEVICE u32 pair(u32 codes, u32 select) {
    constexpr u32 MINUS_128 = 0xc300c300;
    u32 biased = __byte_perm(codes, 0x4343, select), bias = MINUS_128 + ZERO * 0x10001;
    if constexpr (BITS == 8) {
      // The mantissa holds only 7 bits. The eighth decides whether 128 or 256 is subtracted.
      bias = and_or(~biased, 0x00800080, MINUS_128);
      biased &= 0xff7fff7f;
    }
    u32 centred;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(centred) : "r"(biased), "r"(ONES), "r"(bias));
    return centred;
  }
};

// Dequantizes a group's weights and rounds them to the activations' dtype, two at a time.
template <class Block, class Activation, bool HAS_FINE_SCALES = __is_base_of(FineScales, Block)>
struct GroupRounder : GroupDecoder<Block> {
  using GroupDecoder<Block>::GroupDecoder;

  DEVICE u32 pair(u32 codes, int first) const {
    return Activation::narrow(this->weight(codes, first), this->weight(codes, first + 1));
  }
};

// float16 is precise enough to dequantize in half2 arithmetic, provided that codes are first
// centred on zero, which keeps the offset small and avoids cancellation.
template <class Block>
struct GroupRounder<Block, Float16, false> {
  static constexpr int CENTRE = Block::HAS_MIN ? 1 << (Block::BITS - 1) : Block::ZERO;
  // With a min, codes are measured in units of CENTRE, so the offset is just `scale` - min.
  static constexpr int UNITS = Block::HAS_MIN ? CENTRE : 1;
  // The top byte of the float16 whose ulp is 1 / UNITS.
  static constexpr u32 BASE = 0x64 - (Block::HAS_MIN ? 4 * (Block::BITS - 1) : 0);
  u32 scales, offsets = 0;

  DEVICE GroupRounder(const Block& block, int row, int group) {
    if constexpr (Block::HAS_MIN) {
      float scale = UNITS * block.scale(row, group);
      if constexpr (Block::COLS > 32) scale = UNITS * block.factor(row) * block.multiplier(row, group);
      // Duplicating each half this way costs no instruction: the fma can select halves itself.
      asm("{.reg .b16 s, o; mov.b32 {s, o}, %2; mov.b32 %0, {s, s}; mov.b32 %1, {o, o};}"
          : "=r"(scales), "=r"(offsets) : "r"(Float16::narrow(scale, scale - block.minimum(row, group))));
    } else {
      scales = Float16::narrow(block.scale(row, group), block.scale(row, group));
    }
  }

  DEVICE u32 pair(u32 codes, int first) const {
    u32 weights = __byte_perm(codes, BASE, first ? 0x4342 : 0x4140);
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(weights) : "r"((BASE << 8 | CENTRE) * 0x10001));
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(weights) : "r"(scales), "r"(offsets));
    return weights;
  }
};

template <class, class>
constexpr bool IS_SAME = false;

template <class T>
constexpr bool IS_SAME<T, T> = true;

// Any float16 is exactly the sum of two bfloat16 numbers: its leading 8 bits, and the rest. Returns
// one of those parts for both values of a pair.
DEVICE u32 bfloat16_part(u32 pair, bool is_rest) {
  u32 bits[2];
  UNROLL for (int i = 0; i < 2; i++) {
    const float value = Float16::widen(pair, i);
    bits[i] = __float_as_uint(is_rest ? value - __uint_as_float(__float_as_uint(value) & 0xffff0000) : value);
  }
  return __byte_perm(bits[0], bits[1], 0x7632);
}

template <class BlockType, class Activation, int TOKENS>
struct TensorCoreEngine {
  using Block = BlockType;
  using Ops = Operands<Activation>;
  static constexpr int OCTETS = TOKENS / 8;
  static constexpr bool IS_PLAIN = Block::BITS == 16, EXACT = TOKENS <= 16 && !IS_PLAIN;
  // The super-block scale (d), which all groups of a block share, is applied once, to their sum.
  static constexpr bool HAS_FACTOR = EXACT && Block::COLS > 32;
  static constexpr float UNIT = EXACT ? Ops::template UNIT<Block::BITS, Block::ZERO> : 1;

  // [octet of tokens][2 * row + which of the lane's two tokens]. `store` divides them by UNIT.
  float sums[OCTETS][4] = {};

  // Preloads a tile's activations into registers, up to 16 tokens. With more, the arithmetic hides
  // the latency of loading weights, and needs those registers.
  DEVICE auto hold(const DirectActivations<Block, TOKENS>& x, u32& arrived) const {
    if constexpr (TOKENS <= 16) return HeldActivations<Block, TOKENS>(x, arrived);
    else return x;
  }

  DEVICE auto hold(const NormedActivations<Block, Activation>& x, u32&) const { return x; }

  // The block's columns start at strip `first` of `x`.
  template <class Activations>
  DEVICE void multiply(const Block& block, const Activations& x, int first) {
    float min_sums[OCTETS][4] = {}, block_sums[OCTETS][4] = {};
    UNROLL for (int strip = 0; strip < Block::COLS / 32; strip++) {
      if (EXACT && strip == 4 && never(strip)) break;
      const auto load = [&](int octet, u32 (&pairs)[4]) { x.load(octet, first + strip, pairs); };
      if constexpr (IS_PLAIN) {
        multiply_numbers(block, load);
      } else if constexpr (EXACT) {
        multiply_codes<!Activations::HAS_SUMS && Block::HAS_MIN>(block, strip, load, HAS_FACTOR ? block_sums : sums, min_sums);
      } else {
        multiply_rounded(block, strip, load);
      }
    }
    if constexpr (HAS_FACTOR) {
      UNROLL for (int n = 0; n < OCTETS; n++) {
        add_scaled(sums[n], block_sums[n], block.factor(0), block.factor(1));
      }
    }
    if constexpr (EXACT && Block::HAS_MIN) {
      if constexpr (Activations::HAS_SUMS) multiply_sums(block, x, min_sums);
      constexpr float RATIO = (Activations::HAS_SUMS ? 1 : Ops::template UNIT<Block::MIN_BITS, 0>) / UNIT;
      UNROLL for (int n = 0; n < OCTETS; n++) {
        add_scaled(sums[n], min_sums[n], block.dmin(0) * (-1 / RATIO), block.dmin(1) * (-1 / RATIO));
      }
    }
  }

  // This warp's share of the sums of a step's groups. A row of ones in row g of A sums group g.
  template <class Activations>
  DEVICE void sum_groups(const Activations& x) const {
    const int own_group = threadIdx.x / 4;
    UNROLL for (int n = 0; n < OCTETS; n++) {
      float found[4] = {};
      UNROLL for (int first = 0; first < Activations::GROUPS; first += Activations::SHARING_WARPS) {
        const int group = first + threadIdx.z;
        const u32 ones = group == own_group ? Ops::ONES : 0, chooser[4] = {ones, 0, ones, 0};
        u32 pairs[4];
        x.load(n, group, pairs);
        UNROLL for (int word = 0; word < 2; word++) Ops::mma(found, chooser, pairs + 2 * word);
      }
      if (own_group % Activations::SHARING_WARPS == threadIdx.z) {
        UNROLL for (int i = 0; i < 2; i++) x.sums[8 * n + 2 * (threadIdx.x % 4) + i][own_group] = found[i];
      }
    }
  }

  // Multiplies the eight mins of each row by the groups' sums. A float is exactly the sum of three
  // bfloat16 numbers, and an mma takes two such parts of each sum, so nothing is rounded.
  template <class Activations>
  DEVICE void multiply_sums(const Block& block, const Activations& x, float (&min_sums)[OCTETS][4]) const {
    using Wide = Operands<BFloat16>;
    const int quarter = threadIdx.x % 4;
    u32 mins[4];
    UNROLL for (int row = 0; row < 2; row++) {
      const u32 four = quarter < 2 ? block.four_mins(row, 0) : block.four_mins(row, 4);
      mins[row] = mins[row + 2] = Wide::pair<Block::MIN_BITS, 0>(four, quarter % 2 ? 0x4342 : 0x4140);
    }
    UNROLL for (int n = 0; n < OCTETS; n++) {
      float2 rest = reinterpret_cast<const float2*>(x.sums + 8 * n)[threadIdx.x];
      u32 parts[4] = {};
      UNROLL for (int i = 0; i < 3; i++) {
        parts[i] = __byte_perm(__float_as_uint(rest.x), __float_as_uint(rest.y), 0x7632);
        rest = {rest.x - BFloat16::widen(parts[i], 0), rest.y - BFloat16::widen(parts[i], 1)};
      }
      UNROLL for (int i = 0; i < 4; i += 2) Wide::mma(min_sums[n], mins, parts + i);
    }
  }

  // Multiplies unquantized weights. Nothing is rounded: if weights and activations differ in dtype,
  // the float16 operand is split into two bfloat16 parts.
  template <class Load>
  DEVICE void multiply_numbers(const Block& block, Load load) {
    constexpr bool IS_MIXED = !IS_SAME<typename Block::Number, Activation>;
    constexpr bool SPLITS_X = IS_MIXED && IS_SAME<Activation, Float16>, SPLITS_WEIGHTS = IS_MIXED && !SPLITS_X;
    UNROLL for (int n = 0; n < OCTETS; n++) {
      u32 pairs[4];
      load(n, pairs);
      UNROLL for (int step = 0; step < (IS_MIXED ? 4 : 2); step++) {
        const int word = step % 2;
        u32 weights[4], x[2];
        UNROLL for (int i = 0; i < 4; i++) {
          const u32 pair = block.pair(i % 2, 2 * word + i / 2);
          weights[i] = SPLITS_WEIGHTS ? bfloat16_part(pair, step / 2) : pair;
        }
        UNROLL for (int i = 0; i < 2; i++) {
          x[i] = SPLITS_X ? bfloat16_part(pairs[2 * word + i], step / 2) : pairs[2 * word + i];
        }
        if constexpr (IS_MIXED) Operands<BFloat16>::mma(sums[n], weights, x);
        else Ops::mma(sums[n], weights, x);
      }
    }
  }

  template <class Load>
  DEVICE void multiply_rounded(const Block& block, int strip, Load load) {
    u32 weights[2][4];
    UNROLL for (int word = 0; word < 2; word++) {
      UNROLL for (int i = 0; i < 4; i++) {
        const GroupRounder<Block, Activation> rounder(block, i % 2, group_of<Block>(strip, word));
        weights[word][i] = rounder.pair(block.codes(i % 2, strip, word), i / 2 * 2);
      }
    }
    UNROLL for (int n = 0; n < OCTETS; n++) {
      u32 pairs[4];
      load(n, pairs);
      UNROLL for (int word = 0; word < 2; word++) Ops::mma(sums[n], weights[word], pairs + 2 * word);
    }
  }

  template <bool WITH_MINS, class Load>
  DEVICE void multiply_codes(const Block& block, int strip, Load load, float (&totals)[OCTETS][4],
                             float (&min_sums)[OCTETS][4]) {
    constexpr int GROUP_WORDS = Block::GROUP / 16;
    u32 codes[2][4], mins[2][4];
    UNROLL for (int i = 0; i < 4; i++) {
      const int row = i % 2;
      UNROLL for (int word = 0; word < 2; word++) {
        codes[word][i] = Ops::template pair<Block::BITS, Block::ZERO>(
            block.codes(row, strip, word), i < 2 ? 0x4140 : 0x4342);
      }
      // A second mma, with the min in every column, saves a separate pass to sum the activations.
      if constexpr (WITH_MINS) {
        UNROLL for (int first = 0; first < 2; first += GROUP_WORDS) {
          const int group = group_of<Block>(strip, first);
          // Bytes 4 and 5 give the same result, but with equal selectors the compiler would merge
          // the two permutations and then need a register copy.
          const u32 twice = (i < 2 ? 0x4040 : 0x5050) + 0x101 * (group % 4);
          mins[first][i] = Ops::template pair<Block::MIN_BITS, 0>(block.four_mins(row, group), twice);
        }
      }
    }
    UNROLL for (int n = 0; n < OCTETS; n++) {
      u32 pairs[4];
      load(n, pairs);
      UNROLL for (int first = 0; first < 2; first += GROUP_WORDS) {
        float group_sum[4] = {};
        UNROLL for (int word = first; word < first + GROUP_WORDS; word++) {
          Ops::mma(group_sum, codes[word], pairs + 2 * word);
          if constexpr (WITH_MINS) Ops::mma(min_sums[n], mins[first], pairs + 2 * word);
        }
        const int group = group_of<Block>(strip, first);
        if constexpr (HAS_FACTOR) {
          add_scaled(totals[n], group_sum, block.multiplier(0, group), block.multiplier(1, group));
        } else {
          add_scaled(totals[n], group_sum, block.scale(0, group), block.scale(1, group));
        }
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
