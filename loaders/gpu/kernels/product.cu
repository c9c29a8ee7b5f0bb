// The arguments of a matmul, and how it is divided among warps. In threadIdx, x is the lane, y the
// split of the columns (split-K), and z the tile row. A small matrix also has its columns split among
// thread blocks, into slices. y then gets each slice's partial result, one after the other.

constexpr int MAX_SEGMENTS = 4;

enum class Gate : int { NONE, SILU, GELU, GELU_TANH, SWIGLU_OAI };

// MoE routing. Mirrors ROUTES in arguments.py. A pair is a token and one of its experts, and y has
// a row for each pair.
struct Routes {
  RowIds ids;
  const int* runs;      // The output of sort_pairs. If null, thread blocks search the ids.
  const void* factors;  // If set, the router's weight for each pair, which scales its result.
  const float* scales;  // If set, a second scale for each held expert's result.
  // If set, [tensor][expert]: how many bytes from an expert's own address its cached copy lies.
  const i64* moves;
  int first_expert;     // This GPU holds `experts` of `all_experts`, starting with this one.
  int experts;
  int all_experts;
  int first_wanted;     // This launch multiplies `wanted` of the held experts, starting with this one.
  u32 wanted;
  int pairs_in_input;   // How many consecutive pairs share a row of x.
  int bias_stride;
  Dtype factor_dtype;
  Gate gate_of_y;  // If set, y already holds the gate projection, and this is the up projection.
};

// Mirrors PRODUCT in arguments.py. Segments are fused matrices that share x, such as Q, K and V.
struct Product {
  Matrix segments[MAX_SEGMENTS];
  const u8* x;
  void* y;
  const void* bias;
  u64* best;             // If set, gets each token's argmax key (ranking.cu); y is not written.
  const void* residual;  // If set, is added to the result. It has y's dtype and strides.
  const u8* norm;        // RMSNorm's weights, in x's dtype, for kernels with that prologue.
  int tokens;            // In an MoE matmul, the number of pairs.
  int cols;
  int y_stride;
  Dtype x_dtype;
  Dtype y_dtype;
  Dtype bias_dtype;
  Gate gate;  // If set, y is gate(first segment) * second segment.
  float epsilon;
  Routes routes;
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

// Always false, but the compiler cannot tell. A branch on this is a scheduling barrier: without it,
// the compiler hoists so much work that registers spill.
DEVICE bool never(int strip) { return strip == blockDim.x; }

DEVICE float gated(Gate gate, float x, float up) {
  if (gate == Gate::GELU) return 0.5f * x * (1 + erff(0.70710678f * x)) * up;
  // (1 + tanh(u)) / 2 is the logistic function of 2u.
  float exponent = gate == Gate::SILU ? x : 1.59576912f * fmaf(0.044715f * x * x, x, x);
  if (gate == Gate::SWIGLU_OAI) {
    // fminf would hide a NaN.
    x = x > 7 ? 7 : x;
    up = 1 + (up > 7 ? 7 : up < -7 ? -7 : up);
    exponent = 1.702f * x;
  }
  return __fdividef(x, 1 + __expf(-exponent)) * up;
}

// Loads the eight activations (four pairs) that match a lane's weights in a strip of 32 columns.
template <class Block>
DEVICE void load_strip_activations(const u8* x, int strip, u32 (&pairs)[4]) {
  if constexpr (Block::RUN == 8) {
    load_cached<16>(x + 64 * strip, pairs);
  } else {
    load_cached<8>(x + 64 * strip, pairs);
    load_cached<8>(x + 64 * strip + 32, pairs + 2);
  }
}
