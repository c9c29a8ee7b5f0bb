// Engines that need no tensor cores: weights and activations both become fp32.

// For raw blocks. Four lanes share two rows, and read activations straight from memory.
template <class BlockType, class Activation, int TOKEN_COUNT, int WARP_LIMIT>
struct PortableEngine {
  using Block = BlockType;
  static constexpr int TOKENS = TOKEN_COUNT, MAX_WARPS = WARP_LIMIT;
  float sums[TOKENS][2] = {};
  const u8* x[TOKENS];

  DEVICE PortableEngine(const Product& product, int first_token) {
    const int column = QuadLanes::column<Block::RUN>(threadIdx.x, 0);
    UNROLL for (int t = 0; t < TOKENS; t++) {
      x[t] = activations_of<Block>(product, first_token + t, column);
    }
  }

  DEVICE void advance(u32 blocks) {
    UNROLL for (int t = 0; t < TOKENS; t++) x[t] += blocks * 2 * Block::COLS;
  }

  DEVICE void multiply(const Block& block) {
    UNROLL for (int strip = 0; strip < Block::COLS / 32; strip++) {
      u32 pairs[TOKENS][4];
      UNROLL for (int t = 0; t < TOKENS; t++) load_strip_activations<Block>(x[t], strip, pairs[t]);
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

// A lane to a row. The warp widens a block's activations once, into shared memory, and every lane
// then reads the same address, which costs one broadcast.
template <class BlockType, class Activation, int TOKEN_COUNT, int WARP_LIMIT>
struct Row32Engine {
  using Block = BlockType;
  static constexpr int TOKENS = TOKEN_COUNT, MAX_WARPS = WARP_LIMIT, QUADS = Block::COLS / 4;
  using Staged = float4[TOKENS][QUADS];
  float sums[TOKENS] = {};
  const u8* x[TOKENS];

  DEVICE Row32Engine(const Product& product, int first_token) {
    UNROLL for (int t = 0; t < TOKENS; t++) {
      x[t] = activations_of<Block>(product, first_token + t, 4 * threadIdx.x);
    }
  }

  DEVICE void advance(u32 blocks) {
    UNROLL for (int t = 0; t < TOKENS; t++) x[t] += blocks * 2 * Block::COLS;
  }

  DEVICE void stage(Staged& staged) const {
    UNROLL for (int t = 0; t < TOKENS; t++) {
      UNROLL for (int first = 0; first < QUADS; first += WARP) {
        u32 pairs[2];
        load_cached<8>(x[t] + 8 * first, pairs);
        staged[t][first + threadIdx.x] = {
            Activation::widen(pairs[0], 0), Activation::widen(pairs[0], 1),
            Activation::widen(pairs[1], 0), Activation::widen(pairs[1], 1)};
      }
    }
  }

  DEVICE void multiply(const Block& block) {
    __shared__ Staged staged_by_warp[MAX_WARPS];
    Staged& staged = staged_by_warp[threadIdx.z * blockDim.y + threadIdx.y];
    stage(staged);
    __syncwarp();
    UNROLL for (int quad = 0; quad < QUADS; quad++) {
      const int strip = quad / 8, word = quad % 8;
      if (TOKENS > 1 && word == 0 && never(strip)) break;
      const GroupDecoder<Block> decoder(block, 0, group_of<Block>(strip, word));
      const u32 codes = block.codes(0, strip, word);
      UNROLL for (int t = 0; t < TOKENS; t++) {
        const float4 four = staged[t][quad];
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
