// Assigns tokens to thread blocks in an ordinary (not MoE) matmul: each takes TOKENS consecutive
// ones. A slot is a token's index within its thread block.

DEVICE u32 own_slice() { return blockIdx.z; }
// How many warps, over all slices, share a tile row's columns.
DEVICE u32 all_splits() { return blockDim.y * gridDim.z; }

template <int TOKENS>
struct Pass {
  static DEVICE bool begin(const Product&) { return true; }
  static DEVICE int tokens(const Product& product) { return min(product.tokens - output(0), TOKENS); }
  static DEVICE int output(int slot) { return blockIdx.y * TOKENS + slot; }

  // Slots past the last token read the last token again.
  static DEVICE const u8* activations(const Product& product, int slot, int col) {
    return product.x + 2 * (i64(min(output(slot), product.tokens - 1)) * product.cols + col);
  }

  static DEVICE Matrix matrix(const Product&, const Matrix& segment) { return segment; }
  static DEVICE float bias(const Product& product, int row) { return load_number(product.bias, product.bias_dtype, row); }

  static DEVICE float complete(const Product& product, int, i64 index, float value) {
    return product.residual ? value + load_number(product.residual, product.y_dtype, index) : value;
  }
};
