// The operators that take each token, or each of its heads, by itself. Each struct mirrors one in
// operator_structs.py.

struct Normalize {
  View x, out, residual, gate;  // If there is a gate, its SiLU multiplies the norm.
  Norm norm;
  float scale;
};

// The grid's x is the token, and y the head.
extern "C" __global__ __launch_bounds__(1024) void normalize(const Normalize task) {
  const auto own = [](const View& view) { return view.at(blockIdx.x, blockIdx.y); };
  const Normalized normalized(own(task.x), task.norm);
  for (int i = threadIdx.x; i < task.x.size; i += blockDim.x) {
    float value = normalized[i];
    if (task.gate.data) value *= activate(Activation::SILU, own(task.gate)[i]);
    if (task.residual.data) value += own(task.residual)[i];
    own(task.out).set(i, value * task.scale);
  }
}

struct Pointwise {
  View x, out, factor, residual;
  Activation activation;
  float scale;
};

// The grid's x is the token, y the head, and z a part of its numbers.
extern "C" __global__ void pointwise(const Pointwise task) {
  const auto own = [](const View& view) { return view.at(blockIdx.x, blockIdx.y); };
  const int index = blockIdx.z * blockDim.x + threadIdx.x;
  if (index >= task.out.size) return;
  float value = activate(task.activation, own(task.x)[index]) * task.scale;
  if (task.factor.data) value *= own(task.factor)[index];
  if (task.residual.data) value += own(task.residual)[index];
  own(task.out).set(index, value);
}

struct KeepRows {
  View x;
  const i64* ids;
  int count;
};

// A thread takes a column through all rows, so no row is overwritten before it has been moved.
extern "C" __global__ void keep_rows(const KeepRows task) {
  const int col = blockIdx.x * blockDim.x + threadIdx.x;
  if (col >= task.x.size) return;
  for (int row = 0; row < task.count; row++) task.x.at(row).set(col, task.x.at(task.ids[row])[col]);
}

struct SumExperts {
  View terms, out, residual;
  // If there is a shared expert, its result is weighed by the sigmoid of x @ gate.
  View shared, x;
  const float* gate;
  float scale;
};

// The grid's x is the token, and y a part of its numbers.
extern "C" __global__ void sum_experts(const SumExperts task) {
  const int token = blockIdx.x, col = blockIdx.y * blockDim.x + threadIdx.x;
  float share = 0;
  if (task.shared.data) {
    for (int i = threadIdx.x; i < task.x.size; i += blockDim.x) share = fmaf(task.x.at(token)[i], task.gate[i], share);
    share = sigmoid(sum_in_block(share));
  }
  if (col >= task.out.size) return;
  float sum = task.shared.data ? share * task.shared.at(token)[col] : 0;
  for (int expert = 0; expert < task.terms.heads; expert++) sum += task.terms.at(token, expert)[col];
  sum *= task.scale;
  task.out.at(token).set(col, task.residual.data ? sum + task.residual.at(token)[col] : sum);
}
