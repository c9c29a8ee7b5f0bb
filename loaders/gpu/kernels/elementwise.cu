// The operators that take each token, or each of its heads, by itself. Each struct mirrors one in
// operator_structs.py.

struct Normalize {
  View x, out, residual, gate;  // If there is a gate, its activation multiplies the norm.
  Norm norm;
  Activation activation;
  int weight_stride;  // From one head's weights to the next one's, or 0 if they share them.
  float scale;
};

// The grid's x is the token, and y the head.
extern "C" __global__ __launch_bounds__(1024) void normalize(const Normalize task) {
  const auto own = [](const View& view) { return view.at(blockIdx.x, blockIdx.y); };
  Norm norm = task.norm;
  norm.weights += blockIdx.y * task.weight_stride;
  const Normalized normalized(own(task.x), norm);
  for (int i = threadIdx.x; i < task.x.size; i += blockDim.x) {
    float value = normalized[i];
    if (task.gate.data) value *= activate(task.activation, own(task.gate)[i]);
    if (task.residual.data) value += own(task.residual)[i];
    own(task.out).set(i, value * task.scale);
  }
}

struct Pointwise {
  View x, out, factor, residual;
  Activation activation;
  float scale, input_scale;
};

// The grid's x is the token, y the head, and z a part of its numbers.
extern "C" __global__ void pointwise(const Pointwise task) {
  const auto own = [](const View& view) { return view.at(blockIdx.x, blockIdx.y); };
  const int index = blockIdx.z * blockDim.x + threadIdx.x;
  if (index >= task.out.size) return;
  float value = activate(task.activation, own(task.x)[index] * task.input_scale) * task.scale;
  if (task.factor.data) value *= own(task.factor)[index];
  if (task.residual.data) value += own(task.residual)[index];
  own(task.out).set(index, value);
}

DEVICE float dot_in_block(const Vector& first, const Vector& second) {
  float sum = 0;
  for (int i = threadIdx.x; i < first.size; i += blockDim.x) sum = fmaf(first[i], second[i], sum);
  return sum_in_block(sum);
}

struct Dot {
  View x, vector, out;
};

// The grid's x is the token.
extern "C" __global__ __launch_bounds__(1024) void dot(const Dot task) {
  const float sum = dot_in_block(task.x.at(blockIdx.x), task.vector.at(blockIdx.x));
  if (threadIdx.x == 0) task.out.at(blockIdx.x).set(0, sum);
}

struct ClipLength {
  View x, factors;
  const float* weights;
  float limit, epsilon;
};

// The grid's x is the token, and y the head.
extern "C" __global__ __launch_bounds__(1024) void clip_length(const ClipLength task) {
  const Vector x = task.x.at(blockIdx.x, blockIdx.y);
  const auto weighted = [&](int i) { return task.weights ? x[i] * task.weights[blockIdx.y * x.size + i] : x[i]; };
  float squares = 0;
  for (int i = threadIdx.x; i < x.size; i += blockDim.x) squares = fmaf(weighted(i), weighted(i), squares);
  squares = sum_in_block(squares);
  const float length = squares ? squares * rsqrtf(squares) : 0;
  float factor = fminf(__fdividef(task.limit, length + task.epsilon), 1);
  if (task.factors.data) factor *= task.factors.at(blockIdx.x)[0];
  for (int i = threadIdx.x; i < x.size; i += blockDim.x) x.set(i, weighted(i) * factor);
}

struct MixResiduals {
  View states, queries, out;
  float epsilon;
};

// The grid's x is the token, and y the query. Its shared memory has two floats for each state.
extern "C" __global__ __launch_bounds__(1024, 1) void mix_residuals(const MixResiduals task) {
  extern __shared__ float2 scores_and_inverses[];
  const int count = task.states.heads;
  const int size = task.states.size;
  float largest = -3e38f;
  for (int index = 0; index < count; index++) {
    const Vector state = task.states.at(blockIdx.x, index);
    const float inverse = rsqrtf(__fdividef(dot_in_block(state, state), size) + task.epsilon);
    const float score = dot_in_block(state, task.queries.at(blockIdx.y)) * inverse * rsqrtf(size);
    if (threadIdx.x == 0) scores_and_inverses[index] = {score, inverse};
    largest = fmaxf(largest, score);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < size; i += blockDim.x) {
    float sum = 0, total = 0;
    for (int index = 0; index < count; index++) {
      const float2 own = scores_and_inverses[index];
      const float weight = __expf(own.x - largest);
      sum = fmaf(weight * own.y, task.states.at(blockIdx.x, index)[i], sum);
      total += weight;
    }
    task.out.at(blockIdx.x, blockIdx.y).set(i, __fdividef(sum, total));
  }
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
  View terms, gates, out, residual;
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
  for (int expert = 0; expert < task.terms.heads; expert++) {
    const float term = task.terms.at(token, expert)[col];
    sum += task.gates.data ? term * sigmoid(task.gates.at(token, expert)[col]) : term;
  }
  sum *= task.scale;
  task.out.at(token).set(col, task.residual.data ? sum + task.residual.at(token)[col] : sum);
}
