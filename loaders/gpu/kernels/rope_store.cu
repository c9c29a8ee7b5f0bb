// Everything between the QKV projection and attention: each head's norm, RoPE, and the write to the
// KV cache. A warp takes one head of one token: the queries, then the keys, then the values.

// Mirrors ROPE_STORE in operator_structs.py.
struct RopeStore {
  Batch batch;
  KvLayer cache;
  View queries, keys, values;
  Norm query_norm, key_norm, value_norm;
  const float* angles;  // [token][the pairs' cosines, then their sines]
  int pairs, first_rotated, is_interleaved;
};

// `to` may be the head itself: a lane writes only what no other lane still reads.
DEVICE void rotate(const RopeStore& task, const Normalized& head, int pairs, const Vector& to) {
  for (int i = threadIdx.x; i < to.size; i += WARP) {
    if (u32(i - task.first_rotated) >= u32(2 * pairs)) to.set(i, head[i]);
  }
  const float* angles = task.angles + i64(blockIdx.x) * 2 * pairs;
  for (int pair = threadIdx.x; pair < pairs; pair += WARP) {
    const int low = task.first_rotated + (task.is_interleaved ? 2 * pair : pair);
    const int high = low + (task.is_interleaved ? 1 : pairs);
    const float first = head[low], second = head[high];
    const float cosine = angles[pair], sine = angles[pairs + pair];
    to.set(low, first * cosine - second * sine);
    to.set(high, second * cosine + first * sine);
  }
}

extern "C" __global__ __launch_bounds__(WARP) void rope_store(const RopeStore task) {
  const int index = blockIdx.x, stored_head = int(blockIdx.y) - task.queries.heads;
  if (stored_head < 0) {
    const Vector query = task.queries.at(index, blockIdx.y);
    return rotate(task, Normalized(query, task.query_norm), task.pairs, query);
  }
  const Token token = task.batch.tokens[index];
  const int head = stored_head % task.cache.heads;
  u8* entry = task.cache.entry(token, head, token.position);
  if (stored_head < task.cache.heads) {
    const Normalized key(task.keys.at(index, head), task.key_norm);
    rotate(task, key, task.pairs, {entry, 0, task.keys.size, task.cache.dtype});
  } else {
    const Normalized value(task.values.at(index, head), task.value_norm);
    rotate(task, value, 0, {entry + task.cache.value_offset, 0, task.values.size, task.cache.dtype});
  }
}
