// y = x @ w.T for a few tokens. This is the skeleton; an engine multiplies one tile.
//
// A thread block is (lane, split, tile row): its warps share the columns of a tile row between
// them, and meet in shared memory, where their sums are added in a fixed order.

constexpr int MAX_SEGMENTS = 4;

// Mirrors PRODUCT in arguments.py. Segments are matrices of one layout that share the input.
struct Product {
  Matrix segments[MAX_SEGMENTS];
  const u8* x;
  void* y;
  const void* bias;
  u64* best;  // If set, receives each token's rank key, and y is not written.
  int tokens;
  int row_blocks;
  int y_stride;
  Dtype y_dtype;
  Dtype bias_dtype;
};

DEVICE Matrix own_segment(const Product& product) {
  Matrix segment = product.segments[0];
  UNROLL for (int i = 1; i < MAX_SEGMENTS; i++) {
    if (int(blockIdx.x) >= product.segments[i].first_thread_block) segment = product.segments[i];
  }
  return segment;
}

// False for any strip, but the compiler cannot tell. It will not schedule across a branch on this,
// where otherwise it works so far ahead that registers spill.
DEVICE bool never(int strip) { return strip == blockDim.x; }

DEVICE int own_warp() { return threadIdx.y * blockDim.z + threadIdx.z; }

// A lane's place in the activations of `token`. Lanes past the last token read it again.
template <class Block>
DEVICE const u8* activations_of(const Product& product, int token, int column) {
  const i64 block = i64(min(token, product.tokens - 1)) * product.row_blocks + threadIdx.y;
  return product.x + 2 * (block * Block::COLS + column);
}

// The activations that go with a lane's two words of a strip, as four pairs.
template <class Block>
DEVICE void load_strip_activations(const u8* x, int strip, u32 (&pairs)[4]) {
  if constexpr (Block::RUN == 8) {
    load_cached<16>(x + 64 * strip, pairs);
  } else {
    load_cached<8>(x + 64 * strip, pairs);
    load_cached<8>(x + 64 * strip + 32, pairs + 2);
  }
}

// A ring of tiles stays on its way from memory: each is asked for again as soon as it is used up.
// The exit between two steps also keeps the compiler from delaying those loads.
template <int RING, class Engine>
DEVICE void multiply_tile_row(Engine& engine, const Matrix& matrix, int tile_row, int row_blocks) {
  using Block = typename Engine::Block;
  const int split = blockDim.y;
  typename Block::Reader reader(matrix, tile_row, threadIdx.y, row_blocks, threadIdx.x);
  Block ring[RING] = {};
  int left = row_blocks - threadIdx.y;

  UNROLL for (int i = 0; i < RING; i++) {
    if (i * split < left) ring[i].read(reader);
    reader.advance(split);
  }
  NO_UNROLL while (left > 0) {
    UNROLL for (int i = 0; i < RING; i++) {
      if (i > 0 && left <= 0) break;
      engine.multiply(ring[i]);
      if (RING * split < left) ring[i].read(reader);
      reader.advance(split);
      engine.advance(split);
      left -= split;
    }
  }
}

// One warp's sums. The spare words keep apart, in shared memory's banks, the tokens that a warp
// stores at once, and the two tiles of 16 rows that it reads at once.
template <int TOKENS, int TILE_ROWS>
struct PartialSums {
  static constexpr int WIDTH = TILE_ROWS + 4;
  float by_token[TOKENS][WIDTH];
  float spare[WARP - (TOKENS * WIDTH + WARP / 2) % WARP];
};

// Adds up each row's partial sums, and writes it out or ranks it. A warp takes a token at a time.
template <int TOKENS, int TILE_ROWS>
DEVICE void finish(const Product& product, const PartialSums<TOKENS, TILE_ROWS>* partial_sums) {
  const Matrix matrix = own_segment(product);
  const int lane = threadIdx.x, split = blockDim.y, block_rows = blockDim.z * TILE_ROWS;
  const int first_row = (blockIdx.x - matrix.first_thread_block) * block_rows;
  const int rows = min(matrix.rows - first_row, block_rows);
  const int first_token = blockIdx.y * TOKENS, tokens = min(product.tokens - first_token, TOKENS);

  NO_UNROLL for (int token = own_warp(); token < tokens; token += split * blockDim.z) {
    u64 best = 0;
    NO_UNROLL for (int row = lane; row < rows; row += WARP) {
      const int output = matrix.first_output + first_row + row;
      float sum = 0;
      for (int part = 0; part < split; part++) {
        sum += partial_sums[part * blockDim.z + row / TILE_ROWS].by_token[token][row % TILE_ROWS];
      }
      if (product.bias) sum += load_number(product.bias, product.bias_dtype, output);
      if (product.best) {
        best = max(best, rank_key(sum, output));
      } else {
        const i64 index = i64(first_token + token) * product.y_stride + output;
        store_number(product.y, product.y_dtype, index, sum);
      }
    }
    if (product.best) {
      best = best_in_warp(best);
      if (lane == 0) atomicMax(product.best + first_token + token, best);
    }
  }
}

template <class Engine, int RING>
DEVICE void matmul(const Product& product) {
  constexpr int TILE_ROWS = Engine::Block::Reader::TILE_ROWS;
  __shared__ PartialSums<Engine::TOKENS, TILE_ROWS> partial_sums[Engine::MAX_WARPS];

  const Matrix matrix = own_segment(product);
  const int tile_row = (blockIdx.x - matrix.first_thread_block) * blockDim.z + threadIdx.z;
  if (tile_row * TILE_ROWS < matrix.rows) {
    Engine engine(product, blockIdx.y * Engine::TOKENS);
    multiply_tile_row<RING>(engine, matrix, tile_row, product.row_blocks);
    engine.store(partial_sums[own_warp()].by_token);
  }
  __syncthreads();
  finish(product, partial_sums);
}
