// The fallback MoE matmul, in fp32 without tensor cores, for any layout, activation dtype and GPU.
// It stands in for the cuBLAS path, which cannot route. A thread block takes 32 rows and a run of
// one expert's tokens: each lane has one row, and each warp 8 of the tokens.

constexpr int WARPS = 8, WARP_TOKENS = 8, SLICE_COLS = 256;

// Dequantized weights in shared memory. The padding keeps the rows in different banks.
using Slice = float[WARP][SLICE_COLS + 4];

template <class Block>
struct DecodedRows {
  static DEVICE void fill(Slice& slice, const Matrix& matrix, int first_row, int first_col, int cols) {
    using Reader = typename Block::Reader;
    constexpr int TILE_ROWS = WARP / Reader::TILE_ROWS;
    NO_UNROLL for (int tile = own_warp(); tile < TILE_ROWS * SLICE_COLS / Block::COLS; tile += WARPS) {
      const int row = tile % TILE_ROWS * Reader::TILE_ROWS, col = tile / TILE_ROWS * Block::COLS;
      if (first_row + row >= matrix.rows || first_col + col >= cols) continue;
      Block block;
      block.read(Reader(matrix, (first_row + row) / Reader::TILE_ROWS, (first_col + col) / Block::COLS,
                        cols / Block::COLS, threadIdx.x));
      UNROLL for (int r = 0; r < Reader::ROWS; r++) {
        store_block<Block, Float32>(block, r, reinterpret_cast<u8*>(&slice[row + Reader::row(threadIdx.x, r)][col]));
      }
    }
  }
};

template <Dtype DTYPE>
struct PlainRows {
  static DEVICE void fill(Slice& slice, const Matrix& matrix, int first_row, int first_col, int cols) {
    const int col = first_col + own_thread();
    for (int row = 0; row < min(matrix.rows - first_row, WARP); row++) {
      slice[row][own_thread()] = col < cols ? load_weight(matrix.tiles, DTYPE, i64(first_row + row) * cols + col) : 0;
    }
  }
};

template <class Rows>
DEVICE void routed_fp32(const Product& product) {
  using Tokens = Pass<WARPS * WARP_TOKENS>;
  __shared__ __align__(16) Slice slice;
  __shared__ __align__(16) float strips[WARPS][WARP_TOKENS][WARP];
  if (!Tokens::begin(product)) return;
  const Matrix matrix = Tokens::matrix(product, product.segments[0]);
  const int lane = threadIdx.x, first_row = blockIdx.x * WARP, first_slot = own_warp() * WARP_TOKENS;
  const int row = min(lane, matrix.rows - first_row - 1), tokens = Tokens::tokens(product) - first_slot;
  auto& strip = strips[own_warp()];
  float sums[WARP_TOKENS] = {};
  i64 inputs[WARP_TOKENS];
  UNROLL for (int t = 0; t < WARP_TOKENS; t++) inputs[t] = Tokens::input(product, first_slot + t) * product.cols;

  NO_UNROLL for (int first_col = 0; first_col < product.cols; first_col += SLICE_COLS) {
    __syncthreads();
    Rows::fill(slice, matrix, first_row, first_col, product.cols);
    __syncthreads();
    const int width = tokens > 0 ? min(product.cols - first_col, SLICE_COLS) : 0;
    NO_UNROLL for (int col = 0; col < width; col += WARP) {
      UNROLL for (int t = 0; t < WARP_TOKENS; t++) {
        const i64 index = inputs[t] + first_col + col + lane;
        strip[t][lane] = t < tokens && col + lane < width ? load_number(product.x, product.x_dtype, index) : 0;
      }
      __syncwarp();
      UNROLL for (int i = 0; i < WARP; i += 4) {
        const float4 w = *reinterpret_cast<const float4*>(&slice[row][col + i]);
        UNROLL for (int t = 0; t < WARP_TOKENS; t++) {
          const float4 x = *reinterpret_cast<const float4*>(&strip[t][i]);
          sums[t] = fmaf(w.w, x.w, fmaf(w.z, x.z, fmaf(w.y, x.y, fmaf(w.x, x.x, sums[t]))));
        }
      }
      __syncwarp();
    }
  }

  // The results reuse the activations' shared memory, so that one short loop can write them out.
  UNROLL for (int t = 0; t < WARP_TOKENS; t++) strip[t][lane] = sums[t];
  const int output = matrix.first_output + first_row + row;
  NO_UNROLL for (int t = 0; t < min(tokens, WARP_TOKENS) && row == lane; t++) {
    const i64 index = i64(Tokens::output(first_slot + t)) * product.y_stride + output;
    const float value = product.bias ? strip[t][lane] + Tokens::bias(product, output) : strip[t][lane];
    store_number(product.y, product.y_dtype, index, Tokens::complete(product, first_slot + t, index, value));
  }
}
