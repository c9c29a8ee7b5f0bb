// What the attention kernels share, and the merge of a softmax that was split among thread blocks.

// Mirrors ATTEND in operator_structs.py.
struct Attend {
  Batch batch;
  KvLayer cache;
  View queries, out;
  View sinks;  // If set, a score for each token's heads that joins the softmax, and has no value.
  // Only the kernels that are BIASED read these, and `relative_extent`, `mask_words` and `block_tokens`.
  View relative_queries;
  const float* relative_keys;
  const u32* block_mask;
  // [token][head][split][value size + 2]: the weighted sum of values, the largest score, and the sum
  // of weights. It is not used with a single split.
  float* partial;
  int group;  // The query heads of each KV head.
  int splits;
  int relative_extent, mask_words, block_tokens;
  float scale, cap;

  // Turns dot products into scores, with one branch for them all.
  template <int ROWS, int COLS>
  DEVICE void score(float (&dots)[ROWS][COLS]) const {
    UNROLL for (int i = 0; i < ROWS * COLS; i++) dots[i / COLS][i % COLS] *= scale;
    if (!cap) return;
    UNROLL for (int i = 0; i < ROWS * COLS; i++) {
      float& score = dots[i / COLS][i % COLS];
      score = cap * tanhf(__fdividef(score, cap));
    }
  }

  // What is added to the score of a position that is `distance` before the token's own.
  DEVICE float bias(int token, int head, u32 position, int distance) const {
    // The columns of zeros at each end of the relative keys.
    constexpr int PADDING = 16;
    if (block_mask) {
      const u32 block = position / block_tokens;
      if (!(block_mask[i64(token) * mask_words + block / 32] >> block % 32 & 1)) return -__int_as_float(0x7f800000);
    }
    if (distance >= relative_extent) return 0;
    const Vector query = relative_queries.at(token, head);
    const float* key = relative_keys + PADDING + relative_extent - 1 - distance;
    float sum = 0;
    NO_UNROLL for (int i = 0; i < query.size; i++) sum = fmaf(query[i], key[i * (relative_extent + 2 * PADDING)], sum);
    return sum;
  }

  // What a head's weighted sum is divided by, if its weights are relative to the score `largest`.
  DEVICE float divisor(int token, int head, float largest, float total) const {
    return sinks.data ? total + __expf(sinks.at(token)[head] - largest) : total;
  }

  DEVICE float* partial_of(int token, int head, int split) const {
    return partial + ((i64(token) * queries.heads + head) * splits + split) * (out.size + 2);
  }
};

// Not minus infinity, since that less itself is NaN.
constexpr float LOWEST_SCORE = -3e38f;

// The grid's x is the token and y the head. A thread takes one number, through the splits in order.
extern "C" __global__ __launch_bounds__(1024) void merge_splits(const Attend task) {
  const int token = blockIdx.x, head = blockIdx.y, size = task.out.size;
  const float* parts = task.partial_of(token, head, 0);
  float largest = LOWEST_SCORE;
  for (int split = 0; split < task.splits; split++) largest = fmaxf(largest, parts[split * (size + 2) + size]);
  float sum = 0, total = 0;
  for (int split = 0; split < task.splits; split++, parts += size + 2) {
    const float weight = __expf(parts[size] - largest);
    sum = fmaf(weight, parts[threadIdx.x], sum);
    total = fmaf(weight, parts[size + 1], total);
  }
  task.out.at(token, head).set(threadIdx.x, __fdividef(sum, task.divisor(token, head, largest, total)));
}
