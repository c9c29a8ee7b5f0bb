// Adds each token's partial results in a fixed order, and then applies a matmul's epilogue. The
// parts are a matmul's slices of columns.

// Mirrors SUM in arguments.py. Strides are in numbers. The other fields are as in `Product`.
struct Sum {
  const void* parts;
  const void* bias;
  const void* residual;
  void* y;
  i64 part_stride, token_stride, y_stride;
  int count, width;
  Dtype part_dtype, bias_dtype, y_dtype;
  Gate gate;  // If set, a part has twice `width` columns.
};

extern "C" __global__ void add_parts(const Sum sum) {
  const i64 token = blockIdx.x;
  const int col = blockIdx.y * blockDim.x + threadIdx.x;
  if (col >= sum.width) return;
  const auto total = [&](int col) {
    float value = 0;
    for (int part = 0; part < sum.count; part++) {
      value += load_number(sum.parts, sum.part_dtype, token * sum.token_stride + part * sum.part_stride + col);
    }
    return sum.bias ? value + load_number(sum.bias, sum.bias_dtype, col) : value;
  };
  float value = total(col);
  if (sum.gate != Gate::NONE) value = gated(sum.gate, value, total(col + sum.width));
  const i64 index = token * sum.y_stride + col;
  if (sum.residual) value += load_number(sum.residual, sum.y_dtype, index);
  store_number(sum.y, sum.y_dtype, index, value);
}
