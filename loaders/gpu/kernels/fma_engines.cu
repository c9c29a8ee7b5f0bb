// Matmul engines that need no tensor cores: weights and activations are both converted to fp32.

// A lane's current position in each token's activations.
template <int TOKENS, int LANES_IN_ROW, int RUN>
struct TokenPointers {
  const u8* of[TOKENS];

  DEVICE TokenPointers(const Product& product, int first_col, u8*) {
    const int col = first_col + RUN * (threadIdx.x % LANES_IN_ROW);
    UNROLL for (int t = 0; t < TOKENS; t++) of[t] = Pass<TOKENS>::activations(product, t, col);
  }

  DEVICE void prepare(const Product&) {}

  DEVICE void advance(u32 cols) {
    UNROLL for (int t = 0; t < TOKENS; t++) of[t] += 2 * cols;
  }
};

// The engine for raw GGUF blocks. Four lanes share two rows, and read activations straight from
// global memory.
template <class BlockType, class Activation, int TOKENS>
struct PortableEngine {
  using Block = BlockType;
  using Activations = TokenPointers<TOKENS, 4, Block::RUN>;
  float sums[TOKENS][2] = {};

  DEVICE Activations hold(const Activations& x, u32&) const { return x; }

  DEVICE void multiply(const Block& block, const Activations& x, int) {
    UNROLL for (int strip = 0; strip < Block::COLS / 32; strip++) {
      u32 pairs[TOKENS][4];
      UNROLL for (int t = 0; t < TOKENS; t++) load_strip_activations<Block>(x.of[t], strip, pairs[t]);
      UNROLL for (int word = 0; word < 2; word++) {
        UNROLL for (int row = 0; row < 2; row++) multiply_word(block, row, strip, word, pairs);
      }
    }
  }

  DEVICE void multiply_word(const Block& block, int row, int strip, int word,
                            const u32 (&pairs)[TOKENS][4]) {
    const GroupDecoder<Block> decoder(block, row, group_of<Block>(strip, word));
    const u32 codes = block.codes(row, strip, word);
    UNROLL for (int i = 0; i < 4; i++) {
      UNROLL for (int t = 0; t < TOKENS; t++) {
        const float activation = Activation::widen(pairs[t][2 * word + i / 2], i % 2);
        sums[t][row] = fmaf(decoder.weight(codes, i), activation, sums[t][row]);
      }
    }
  }

  template <int WIDTH>
  DEVICE void store(float (&to)[TOKENS][WIDTH]) const {
    const int lane = threadIdx.x;
    UNROLL for (int t = 0; t < TOKENS; t++) {
      UNROLL for (int row = 0; row < 2; row++) {
        float sum = sums[t][row];
        sum += __shfl_xor_sync(WHOLE_WARP, sum, 1);
        sum += __shfl_xor_sync(WHOLE_WARP, sum, 2);
        if (lane % 4 == 0) to[t][QuadLanes::row(lane, row)] = sum;
      }
    }
  }
};

// A warp's shared-memory buffer. It is outside the engine so that a kernel for two quantization
// types allocates it only once.
template <class Staged, int WARPS>
DEVICE Staged& warp_stage() {
  __shared__ Staged by_warp[WARPS];
  return by_warp[own_warp()];
}

// The engine for the row32 layout, with one row per lane. The warp converts a block's activations
// to fp32 once, into shared memory. All lanes then read the same address, which is one broadcast.
template <class BlockType, class Activation, int TOKENS>
struct Row32Engine {
  using Block = BlockType;
  using Activations = TokenPointers<TOKENS, WARP, 4>;
  static constexpr int MAX_WARPS = TOKENS == 1 ? 16 : 8, QUADS = Block::COLS / 4;
  using Staged = float4[TOKENS][QUADS];
  float sums[TOKENS] = {};

  DEVICE Staged* hold(const Activations& x, u32&) const {
    Staged& staged = warp_stage<Staged, MAX_WARPS>();
    UNROLL for (int t = 0; t < TOKENS; t++) {
      UNROLL for (int first = 0; first < QUADS; first += WARP) {
        u32 pairs[2];
        load_cached<8>(x.of[t] + 8 * first, pairs);
        staged[t][first + threadIdx.x] = {
            Activation::widen(pairs[0], 0), Activation::widen(pairs[0], 1),
            Activation::widen(pairs[1], 0), Activation::widen(pairs[1], 1)};
      }
    }
    __syncwarp();
    return &staged;
  }

  DEVICE void multiply(const Block& block, const Staged* staged, int) {
    UNROLL for (int quad = 0; quad < QUADS; quad++) {
      const int strip = quad / 8, word = quad % 8;
      if (word == 0 && (TOKENS > 1 || strip == 1) && never(strip)) break;
      const GroupDecoder<Block> decoder(block, 0, group_of<Block>(strip, word));
      const u32 codes = block.codes(0, strip, word);
      UNROLL for (int t = 0; t < TOKENS; t++) {
        const float4 four = (*staged)[t][quad];
        sums[t] = fmaf(decoder.weight(codes, 0), four.x, sums[t]);
        sums[t] = fmaf(decoder.weight(codes, 1), four.y, sums[t]);
        sums[t] = fmaf(decoder.weight(codes, 2), four.z, sums[t]);
        sums[t] = fmaf(decoder.weight(codes, 3), four.w, sums[t]);
      }
    }
    __syncwarp();
  }

  template <int WIDTH>
  DEVICE void store(float (&to)[TOKENS][WIDTH]) const {
    UNROLL for (int t = 0; t < TOKENS; t++) to[t][threadIdx.x] = sums[t];
  }
};
