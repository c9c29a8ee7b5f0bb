// Attention for one new token, as in Flash-Decoding. The live positions of the KV cache are split
// among thread blocks. Each gives a partial softmax, and merge_attention joins those in a fixed
// order. The live length is read from the device, so one CUDA graph works at every position.

// Mirrors ATTENTION in arguments.py. Strides are in bytes.
struct Attention {
  const u8* queries;  // [head][key size]
  const u8* keys;     // [KV head][slot][key size]
  const u8* values;   // [KV head][slot][value size]
  const void* sinks;  // If set, a score for each head that joins the softmax, and has no value.
  const i64* position;
  // [head][split][value size + 2]: the weighted sum of values, the largest score, the sum of weights.
  float* partial;
  void* out;  // [head][value size]
  i64 query_stride, key_head_stride, key_stride, value_head_stride, value_stride;
  int group;  // The query heads of each KV head.
  int window;
  int slots;  // A position is at `position % slots`.
  int splits;
  Dtype dtype, sinks_dtype;
  float scale, cap;
};

// Not minus infinity, since that less itself is NaN.
constexpr float LOWEST_SCORE = -3e38f;

extern "C" __global__ void merge_attention(const Attention task) {
  const int head = blockIdx.x, size = blockDim.x;
  const float* parts = task.partial + i64(head) * task.splits * (size + 2);
  const float sink = task.sinks ? load_number(task.sinks, task.sinks_dtype, head) : LOWEST_SCORE;
  float largest = sink;
  for (int split = 0; split < task.splits; split++) largest = fmaxf(largest, parts[split * (size + 2) + size]);
  float sum = 0, total = task.sinks ? __expf(sink - largest) : 0;
  for (int split = 0; split < task.splits; split++, parts += size + 2) {
    const float weight = __expf(parts[size] - largest);
    sum = fmaf(weight, parts[threadIdx.x], sum);
    total = fmaf(weight, parts[size + 1], total);
  }
  store_number(task.out, task.dtype, head * size + threadIdx.x, __fdividef(sum, total));
}
