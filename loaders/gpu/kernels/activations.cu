// The sources of activations for the tensor-core engine. In each, `load` gives a lane the eight
// activations (four 16-bit pairs) that match its weights in a strip of 32 columns. An octet is 8
// tokens, and each lane loads one token of it.

// A warp takes this many columns of a packed tile row at a time, whatever its type.
constexpr int STEP_COLS = 256;

// Each warp reads its own activations from global memory, through L1.
template <class Block, int TOKENS>
struct DirectActivations {
  static constexpr bool IS_STAGED = false, HAS_SUMS = false;
  const u8* x[TOKENS / 8];

  DEVICE DirectActivations(const Product& product, int first_col, u8*) {
    const int lane = threadIdx.x, col = first_col + QuadLanes::column<Block::RUN>(lane, 0);
    UNROLL for (int n = 0; n < TOKENS / 8; n++) {
      x[n] = Pass<TOKENS>::activations(product, 8 * n + lane / 4, col);
    }
  }

  DEVICE void prepare(const Product&) {}

  DEVICE void advance(u32 cols) {
    UNROLL for (int n = 0; n < TOKENS / 8; n++) x[n] += 2 * cols;
  }

  DEVICE void load(int octet, int strip, u32 (&pairs)[4]) const {
    load_strip_activations<Block>(x[octet], strip, pairs);
  }
};

// One tile's activations, loaded into registers all at once. A word of each load is ANDed into
// `arrived`, so that code which uses `arrived` waits for the loads (see RegisterRing).
template <class Block, int TOKENS>
struct HeldActivations {
  static constexpr bool HAS_SUMS = false;
  u32 held[TOKENS / 8][Block::COLS / 32][4];

  DEVICE HeldActivations(const DirectActivations<Block, TOKENS>& x, u32& arrived) {
    UNROLL for (int n = 0; n < TOKENS / 8; n++) {
      UNROLL for (int strip = 0; strip < Block::COLS / 32; strip++) {
        x.load(n, strip, held[n][strip]);
        arrived &= held[n][strip][0] & held[n][strip][Block::RUN == 8 ? 0 : 2];
      }
    }
  }

  DEVICE void load(int octet, int strip, u32 (&pairs)[4]) const {
    UNROLL for (int i = 0; i < 4; i++) pairs[i] = held[octet][strip][i];
  }
};

// Maps the offset of 8 bytes of activations to their offset in shared memory, where a lane's
// columns of a strip are contiguous so that one load reads them all. ldmatrix cannot be used: the
// columns that it gives a lane do not match the lane's weights.
template <class Block>
DEVICE int gathered_offset(int offset) {
  return Block::RUN == 8 ? offset : (offset & ~63) + (offset & 24) * 2 + (offset & 32) / 4;
}

// A quarter of a warp reads 64 bytes from each of two tokens. The padding avoids bank conflicts.
DEVICE constexpr int padded_token_bytes(int cols) { return 2 * cols | 64; }

// A GeForce's tensor cores add in fp32 at half rate, so there a kernel spends other instructions to
// issue fewer mmas.
[[maybe_unused]] constexpr bool HAS_SLOW_MMA = __CUDA_ARCH__ == 860 || __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200;

// Activations double-buffered in shared memory. The ROW_WARPS warps that work on the same columns
// cooperate to copy each step's activations once.
template <class Block, int TOKENS, int ROW_WARPS>
struct StagedActivations {
  static constexpr bool IS_STAGED = true;
  // Whether they also share the work of summing each token's groups of 32, which the mins multiply.
  static constexpr bool HAS_SUMS =
      HAS_SLOW_MMA && TOKENS == 16 && Block::HAS_MIN && Block::GROUP == 32 && Block::COLS == STEP_COLS;
  static constexpr int SHARING_WARPS = ROW_WARPS, GROUPS = STEP_COLS / 32;
  static constexpr int TOKEN_BYTES = padded_token_bytes(STEP_COLS), BYTES = TOKENS * TOKEN_BYTES;
  // Each copy instruction moves a whole 128-byte line for each of a few tokens.
  static constexpr int PIECE = 2 * Block::RUN, LINE = 128, LINE_LANES = LINE / PIECE;
  static constexpr int TOKENS_AT_ONCE = ROW_WARPS * WARP / LINE_LANES, ROUNDS = TOKENS / TOKENS_AT_ONCE;
  const u8* sources[ROUNDS];
  u32 target, own;
  float (*sums)[GROUPS];
  int filling = 0, own_cols;

  DEVICE StagedActivations(const Product& product, int first_col, u8* memory) {
    const int thread = threadIdx.z * WARP + threadIdx.x;
    const int token = thread / LINE_LANES, offset = thread % LINE_LANES * PIECE;
    UNROLL for (int i = 0; i < ROUNDS; i++) {
      sources[i] = Pass<TOKENS>::activations(product, i * TOKENS_AT_ONCE + token, first_col) + offset;
    }
    own_cols = product.cols - first_col - offset / 2;
    sums = reinterpret_cast<float (*)[GROUPS]>(memory + blockDim.y * 2 * BYTES) + threadIdx.y * TOKENS;
    memory += threadIdx.y * 2 * BYTES;
    target = shared_address(memory + token * TOKEN_BYTES + gathered_offset<Block>(offset));
    own = shared_address(memory + threadIdx.x / 4 * TOKEN_BYTES + threadIdx.x % 4 * 16);
  }

  DEVICE void fetch(int col, int ahead) {
    UNROLL for (int at = 0; at < 2 * STEP_COLS; at += LINE) {
      const bool exists = col + (Block::COLS == STEP_COLS ? 0 : at / 2) < own_cols - ahead;
      UNROLL for (int i = 0; i < ROUNDS; i++) {
        copy_async<PIECE>(target + filling + i * TOKENS_AT_ONCE * TOKEN_BYTES + at, sources[i] + at, exists);
      }
    }
    commit_copies();
    UNROLL for (int i = 0; i < ROUNDS; i++) sources[i] += 2 * STEP_COLS * all_splits();
    filling ^= BYTES;
  }

  DEVICE void prepare(const Product&) {}
  DEVICE void advance(u32) {}

  // `fetch` has just switched buffers, so `filling` now points to the one that is ready to read.
  DEVICE void load(int octet, int strip, u32 (&pairs)[4]) const {
    load_shared<4>(own + filling + 8 * octet * TOKEN_BYTES + 64 * strip, pairs);
  }
};

// The RMSNorm prologue: the thread block normalizes its few tokens and keeps them in shared memory.
// Scaling the sums afterwards would save a pass, but x times the norm's weights can overflow
// float16.
template <class Block, class Activation>
struct NormedActivations {
  static constexpr bool IS_STAGED = false, HAS_SUMS = false;
  static constexpr int MAX_TOKENS = 8, MAX_WARPS = 16;
  float (*squares)[MAX_WARPS];
  u8* tokens;
  u32 own;

  DEVICE NormedActivations(const Product& product, int first_col, u8* memory)
      : squares(reinterpret_cast<float (*)[MAX_WARPS]>(memory)),
        tokens(memory + sizeof(float[MAX_TOKENS][MAX_WARPS])) {
    const int token = min(int(threadIdx.x) / 4, product.tokens - 1);
    const int offset = 2 * first_col + threadIdx.x % 4 * 16;
    own = shared_address(tokens + token * padded_token_bytes(product.cols) + offset);
  }

  DEVICE void prepare(const Product& product) {
    NO_UNROLL for (int token = 0; token < product.tokens; token++) add_squares(product, token);
    __syncthreads();
    NO_UNROLL for (int token = 0; token < product.tokens; token++) normalize(product, token);
    __syncthreads();
  }

  DEVICE void add_squares(const Product& product, int token) {
    float sum = 0;
    for (int col = 8 * own_thread(); col < product.cols; col += 8 * WARP * block_warps()) {
      u32 pairs[4];
      load_cached<16>(Pass<MAX_TOKENS>::activations(product, token, col), pairs);
      UNROLL for (int i = 0; i < 8; i++) {
        const float value = Activation::widen(pairs[i / 2], i % 2);
        sum = fmaf(value, value, sum);
      }
    }
    sum = sum_in_warp(sum);
    if (threadIdx.x == 0) squares[token][own_warp()] = sum;
  }

  DEVICE void normalize(const Product& product, int token) {
    const float sum = sum_in_warp(threadIdx.x < block_warps() ? squares[token][threadIdx.x] : 0);
    const float factor = rsqrtf(__fdividef(sum, product.cols) + product.epsilon);
    for (int col = 4 * own_thread(); col < product.cols; col += 4 * WARP * block_warps()) {
      u32 pairs[2], weights[2];
      load_cached<8>(Pass<MAX_TOKENS>::activations(product, token, col), pairs);
      load_cached<8>(product.norm + 2 * col, weights);
      const auto value = [&](int i) {
        return Activation::widen(pairs[i / 2], i % 2) * factor * Activation::widen(weights[i / 2], i % 2);
      };
      u8* to = tokens + token * padded_token_bytes(product.cols) + gathered_offset<Block>(2 * col);
      *reinterpret_cast<uint2*>(to) = {Activation::narrow(value(0), value(1)),
                                       Activation::narrow(value(2), value(3))};
    }
  }

  DEVICE void advance(u32 cols) { own += 2 * cols; }
  DEVICE void load(int, int strip, u32 (&pairs)[4]) const { load_shared<4>(own + 64 * strip, pairs); }
};
