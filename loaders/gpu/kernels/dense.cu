// Kernels for unquantized (floating-point) weight matrices.

// Gathers rows, converting their dtype and adding any bias. A source stride of 0 repeats one row.
extern "C" __global__ void copy_rows(const void* source, Dtype source_dtype, const void* bias,
                                     Dtype bias_dtype, void* out, Dtype out_dtype,
                                     i64 source_stride, i64 source_rows, RowIds wanted,
                                     i64 out_stride, i64 cols, int pieces_in_row) {
  const i64 item = blockIdx.x / pieces_in_row, row = wanted[item];
  const i64 first = blockIdx.x % pieces_in_row * blockDim.x + threadIdx.x;
  const bool exists = row >= 0 && row < source_rows;
  for (i64 col = first; col < cols; col += pieces_in_row * blockDim.x) {
    float value =
        exists ? load_weight(source, source_dtype, row * source_stride + col) : not_a_number();
    if (bias) value += load_number(bias, bias_dtype, col);
    store_number(out, out_dtype, item * out_stride + col, value);
  }
}

// A copy that the benchmark uses to measure memory bandwidth. Each thread issues all of its loads
// before its first store.
extern "C" __global__ void copy_bytes(uint4* out, const u8* source, i64 words) {
  constexpr int WORDS = 4;
  const i64 first = i64(blockIdx.x) * blockDim.x * WORDS + threadIdx.x;
  u32 held[WORDS][4];
  UNROLL for (int i = 0; i < WORDS; i++) {
    load_weights<4>(source + 16 * min(first + i * blockDim.x, words - 1), held[i]);
  }
  UNROLL for (int i = 0; i < WORDS; i++) {
    const i64 word = first + i * blockDim.x;
    if (word < words) out[word] = {held[i][0], held[i][1], held[i][2], held[i][3]};
  }
}

// A matmul for a few tokens whose dtype differs from the weights', where cuBLAS would need one of
// the two rounded. Each warp computes one output.
extern "C" __global__ void mixed_matmul(const void* weights, Dtype weight_dtype, const void* x,
                                        Dtype x_dtype, const void* bias, Dtype bias_dtype, void* y,
                                        Dtype y_dtype, i64 y_stride, int rows, i64 cols) {
  const i64 row = blockIdx.x * blockDim.y + threadIdx.y, token = blockIdx.y;
  if (row >= rows) return;
  float sum = 0;
  _Pragma("unroll 4") for (i64 col = threadIdx.x; col < cols; col += WARP) {
    const float weight = load_weight(weights, weight_dtype, row * cols + col);
    sum = fmaf(weight, load_number(x, x_dtype, token * cols + col), sum);
  }
  sum = sum_in_warp(sum);
  if (bias) sum += load_number(bias, bias_dtype, row);
  if (threadIdx.x == 0) store_number(y, y_dtype, token * y_stride + row, sum);
}
