// The gated delta rule. The columns of a head's state are independent, so a thread block keeps 32 of
// them in registers while it goes through a run's tokens: one read and one write of the state, for any
// number of tokens. Four lanes share a column.

// Mirrors DELTA_RULE in operator_structs.py. A state is [head][slice of 32 columns][row][column].
struct DeltaRule {
  Batch batch;
  i64 offset;
  View queries, keys, values, beta, alpha, out;
  const float *a, *dt_bias;
  const i64* key_heads;
  float epsilon;
};

// A slow decay needs the digits that 1 + small would lose, so there it takes the logarithm's series.
DEVICE float softplus(float x) {
  const float small = __expf(-fabsf(x));
  return fmaxf(x, 0) + (small < 0.02f ? small * (1 - small * (0.5f - small * (1.0f / 3))) : __logf(1 + small));
}

// The grid's x is the slice of columns, and y the value head. The runs take turns along z.
template <int SIZE>
class DeltaSlice {
  static constexpr int COLUMNS = 32;
  static constexpr int SHARERS = 4;
  static constexpr int WARPS = COLUMNS * SHARERS / WARP;
  // A lane has four consecutive rows of every 16, which it reads from shared memory at once.
  static constexpr int QUADS = (SIZE - 1) / 16 + 1;
  static constexpr int PADDED = 16 * QUADS;
  static constexpr int STAGED_TOKENS = 16;

  struct __align__(16) Staged {
    float query[PADDED], key[PADDED], value[COLUMNS], decay, share;
  };

  const DeltaRule& task;
  const int lane = threadIdx.x % WARP;
  const int sharer = threadIdx.x % SHARERS;
  const int column = threadIdx.x / SHARERS;
  const int head = blockIdx.y;
  const int first_column = blockIdx.x * COLUMNS;
  float state[4 * QUADS];

  DEVICE int row_of(int index) const { return index / 4 * 16 + 4 * sharer + index % 4; }

  DEVICE void stage_unit_vector(const Vector& from, float length, float* to) const {
    constexpr int EACH = (PADDED - 1) / WARP + 1;
    float own[EACH];
    float squares = 0;
    UNROLL for (int i = 0; i < EACH; i++) {
      own[i] = i * WARP + lane < SIZE ? from[i * WARP + lane] : 0;
      squares = fmaf(own[i], own[i], squares);
    }
    const float factor = length * rsqrtf(sum_in_warp(squares) + task.epsilon);
    UNROLL for (int i = 0; i < EACH; i++) {
      if (i * WARP + lane < PADDED) to[i * WARP + lane] = own[i] * factor;
    }
  }

  // One warp prepares what the whole block needs of a token.
  DEVICE void stage(int token, Staged& to) const {
    stage_unit_vector(task.queries.at(token, task.key_heads[head]), rsqrtf(SIZE), to.query);
    stage_unit_vector(task.keys.at(token, task.key_heads[head]), 1, to.key);
    to.value[lane] = first_column + lane < SIZE ? task.values.at(token, head)[first_column + lane] : 0;
    if (lane > 0) return;
    const float alpha = task.alpha.at(token)[head] + task.dt_bias[head];
    to.decay = __expf(task.a[head] * softplus(alpha));
    to.share = sigmoid(task.beta.at(token)[head]);
  }

  DEVICE void load_rows(const float* vector, float (&to)[4 * QUADS]) const {
    UNROLL for (int i = 0; i < 4 * QUADS; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(vector + row_of(i));
      to[i] = four.x, to[i + 1] = four.y, to[i + 2] = four.z, to[i + 3] = four.w;
    }
  }

  // The column's value for a key or a query. Four sums keep the multiplications independent.
  DEVICE float recall(const float (&vector)[4 * QUADS]) const {
    float sums[4] = {};
    UNROLL for (int i = 0; i < 4 * QUADS; i++) sums[i % 4] = fmaf(vector[i], state[i], sums[i % 4]);
    float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    UNROLL for (int distance = 1; distance < SHARERS; distance *= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
    return sum;
  }

  DEVICE void take(int token, const Staged& staged) {
    float vector[4 * QUADS];
    load_rows(staged.key, vector);
    const float change = (staged.value[column] - staged.decay * recall(vector)) * staged.share;
    UNROLL for (int i = 0; i < 4 * QUADS; i++) state[i] = fmaf(vector[i], change, state[i] * staged.decay);
    load_rows(staged.query, vector);
    const float result = recall(vector);
    if (sharer == 0 && first_column + column < SIZE) task.out.at(token, head).set(first_column + column, result);
  }

  DEVICE void take_run(int first, int end) {
    __shared__ Staged staged[STAGED_TOKENS];
    float* stored = task.batch.tokens[first].states + task.offset + (head * gridDim.x + blockIdx.x) * SIZE * COLUMNS + column;
    UNROLL for (int i = 0; i < 4 * QUADS; i++) state[i] = row_of(i) < SIZE ? stored[row_of(i) * COLUMNS] : 0;
    NO_UNROLL for (; first < end; first += STAGED_TOKENS) {
      const int count = min(end - first, STAGED_TOKENS);
      NO_UNROLL for (int i = threadIdx.x / WARP; i < count; i += WARPS) stage(first + i, staged[i]);
      __syncthreads();
      NO_UNROLL for (int i = 0; i < count; i++) take(first + i, staged[i]);
      __syncthreads();
    }
    UNROLL for (int i = 0; i < 4 * QUADS; i++) {
      if (row_of(i) < SIZE) stored[row_of(i) * COLUMNS] = state[i];
    }
  }

  DEVICE DeltaSlice(const DeltaRule& task) : task(task) {}

 public:
  static DEVICE void run(const DeltaRule& task) {
    DeltaSlice slice(task);
    NO_UNROLL for (int first = 0, number = 0; first < task.batch.size; number++) {
      const int end = task.batch.end_of_run(first);
      if (number % gridDim.z == blockIdx.z) slice.take_run(first, end);
      first = end;
    }
  }
};
