// The outer structure of every quantized matmul, y = x @ w.T for a few tokens. A ring (rings.cu)
// pipelines the loads of tiles, and an engine multiplies each tile.
//
// A thread block's warps split the columns of a tile row (split-K), and their partial sums are
// added in shared memory in a fixed order. Problem.shared_bytes, in launch/shapes.py, must match
// the shared memory used here.

// One warp's sums. The padding avoids bank conflicts between the tokens that a warp stores at once,
// and between the two 16-row tiles that it reads at once.
template <int TOKENS, int TILE_ROWS>
struct PartialSums {
  static constexpr int WIDTH = TILE_ROWS + 4;
  float by_token[TOKENS][WIDTH];
  float spare[WARP - (TOKENS * WIDTH + WARP / 2) % WARP];
};

// The epilogue: adds up each row's partial sums, applies bias, gate and residual, and stores the
// result or passes it to the fused argmax. Each warp handles one token at a time.
template <int TOKENS, int TILE_ROWS>
DEVICE void finish(const Product& product, const PartialSums<TOKENS, TILE_ROWS>* partial_sums) {
  const Matrix matrix = segment_of(product, false);
  const int lane = threadIdx.x, block_rows = tile_rows_in_block(product) * TILE_ROWS;
  const int first_row = (blockIdx.x - matrix.first_thread_block) * block_rows;
  const int rows = min(matrix.rows - first_row, block_rows);
  const int tokens = Pass<TOKENS>::tokens(product);

  const auto sum_of = [&](int token, int row, int output) {
    float sum = 0;
    NO_UNROLL for (int warp = row / TILE_ROWS; warp < block_warps(); warp += blockDim.z) {
      sum += partial_sums[warp].by_token[token][row % TILE_ROWS];
    }
    return product.bias ? sum + Pass<TOKENS>::bias(product, output) : sum;
  };
  NO_UNROLL for (int token = own_warp(); token < tokens; token += block_warps()) {
    u64 best = 0;
    NO_UNROLL for (int row = lane; row < rows; row += WARP) {
      const int output = matrix.first_output + first_row + row;
      const i64 index = i64(Pass<TOKENS>::output(token) + own_slice() * product.tokens) * product.y_stride + output;
      float value = sum_of(token, row, output);
      if (product.gate != Gate::NONE) {
        value = gated(product.gate, value, sum_of(token, row + block_rows, output + matrix.rows));
      }
      value = Pass<TOKENS>::complete(product, token, index, value);
      if (product.best) {
        best = max(best, rank_key(value, output));
      } else {
        store_number(product.y, product.y_dtype, index, value);
      }
    }
    if (product.best) {
      best = best_in_warp(best);
      if (lane == 0) atomicMax(product.best + Pass<TOKENS>::output(token), best);
    }
  }
}

template <class Ring, class Sums>
DEVICE void multiply_rows(const Product& product, const Matrix& matrix, int tile_row, u8* memory) {
  typename Ring::Engine engine;
  const bool has_rows = tile_row * Ring::Block::Reader::TILE_ROWS < matrix.rows;
  Ring::multiply(engine, product, matrix, tile_row, has_rows, memory);
  // The sums reuse the rings' shared memory, so all warps must be done with it.
  __syncthreads();
  engine.store(reinterpret_cast<Sums*>(memory)[own_warp()].by_token);
}

// `Rings` has one ring for each quantization type among the segments. All warps of a thread block
// use the same one.
template <int TOKENS, int TILE_ROWS, class... Rings>
DEVICE void matmul(const Product& product) {
  using Sums = PartialSums<TOKENS, TILE_ROWS>;
  extern __shared__ __align__(16) u8 memory[];
  if (!Pass<TOKENS>::begin(product)) return;
  const int height = tile_rows_in_block(product);
  const bool is_second_half = threadIdx.z >= height;
  const Matrix matrix = Pass<TOKENS>::matrix(product, segment_of(product, is_second_half));
  const int thread_block = product.gate == Gate::NONE ? blockIdx.x - matrix.first_thread_block : blockIdx.x;
  const int tile_row = thread_block * height + threadIdx.z - is_second_half * height;
  int type = sizeof...(Rings) == 1 ? 0 : segment_of(product, false).type;
  ((type-- == 0 ? multiply_rows<Rings, Sums>(product, matrix, tile_row, memory) : void()), ...);
  __syncthreads();
  finish(product, reinterpret_cast<const Sums*>(memory));
}
