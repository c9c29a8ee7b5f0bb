// What a matmul could not fuse: out = gate(product * scales + bias) * factor * scale + residual.

// Mirrors EPILOGUE in operator_structs.py. In an MoE matmul, a row is a token and one of its experts.
struct Epilogue {
  View product, out, residual;
  const i64* experts;    // If set, the expert of each row.
  const float* factors;  // If set, the router's weight for each row.
  const float* bias;     // If set, [expert][column].
  const float* scales;   // If set, [matrix][expert]: the second scales of the fused matrices.
  int matrix_ends[MAX_SEGMENTS];
  int expert_count;
  Gate gate;
  float scale;
};

// The grid's x is the row, and y a part of its numbers.
extern "C" __global__ void epilogue(const Epilogue task) {
  const int row = blockIdx.x, col = blockIdx.y * blockDim.x + threadIdx.x;
  if (col >= task.out.size) return;
  const i64 expert = task.experts ? task.experts[row] : 0;
  const auto linear = [&](int col) {
    float value = task.product.at(row)[col];
    int matrix = 0;
    UNROLL for (int i = 0; i < MAX_SEGMENTS; i++) matrix += col >= task.matrix_ends[i];
    if (task.scales) value *= task.scales[matrix * task.expert_count + expert];
    return task.bias ? value + task.bias[expert * task.product.size + col] : value;
  };
  float value = linear(col);
  if (task.gate != Gate::NONE) value = gated(task.gate, value, linear(col + task.out.size));
  value *= task.factors ? task.factors[row] * task.scale : task.scale;
  task.out.at(row).set(col, task.residual.data ? value + task.residual.at(row)[col] : value);
}
