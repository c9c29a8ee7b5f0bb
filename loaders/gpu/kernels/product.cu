// The arguments of a matmul, and each warp's share of it. A thread block is (lane, split, tile row).

constexpr int MAX_SEGMENTS = 4;

enum class Gate : int { NONE, SILU, GELU, GELU_TANH, SWIGLU_OAI };

// Mirrors PRODUCT in arguments.py. Segments are matrices that share the input.
struct Product {
  Matrix segments[MAX_SEGMENTS];
  const u8* x;
  void* y;
  const void* bias;
  u64* best;             // If set, receives each token's rank key, and y is not written.
  const void* residual;  // If set, is added to the result. It is laid out as y is.
  const u8* norm;        // RMSNorm's weights, in x's type, for the kernels that apply it.
  int tokens;
  int cols;
  int y_stride;
  Dtype y_dtype;
  Dtype bias_dtype;
  Gate gate;  // If set, y is gate(first segment) * second segment.
  float epsilon;
};

DEVICE int own_warp() { return threadIdx.y * blockDim.z + threadIdx.z; }
DEVICE int own_thread() { return own_warp() * WARP + threadIdx.x; }
DEVICE int block_warps() { return blockDim.y * blockDim.z; }

// With a gate, the second half of a thread block's warps take the same rows of the second segment.
DEVICE int tile_rows_in_block(const Product& product) {
  return product.gate == Gate::NONE ? blockDim.z : blockDim.z / 2;
}

DEVICE Matrix segment_of(const Product& product, bool is_second_half) {
  Matrix segment = product.segments[0];
  UNROLL for (int i = 1; i < MAX_SEGMENTS; i++) {
    const bool has_begun = int(blockIdx.x) >= product.segments[i].first_thread_block;
    if (has_begun || (i == 1 && is_second_half)) segment = product.segments[i];
  }
  return segment;
}

// False for any strip, but the compiler cannot tell. It will not schedule across a branch on this,
// where otherwise it works so far ahead that registers spill.
DEVICE bool never(int strip) { return strip == blockDim.x; }

// Lanes past the last token read it again.
DEVICE const u8* activations_of(const Product& product, int token, int col) {
  return product.x + 2 * (i64(min(token, product.tokens - 1)) * product.cols + col);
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
