// Everything between the QKV projection and attention: each head's norm, RoPE, and the write to the
// KV cache. A warp takes one head of one token: the queries, then the keys, then the values.

// Mirrors ROTATION in operator_structs.py. The grid's x must be the token.
struct Rotation {
  const float* angles;  // [token][the pairs' cosines, then their sines]
  int pairs, first, is_interleaved;

  // `to` may be the head itself: a lane writes only what no other lane still reads.
  DEVICE void apply(const Normalized& head, const Vector& to) const {
    for (int i = threadIdx.x; i < to.size; i += WARP) {
      if (u32(i - first) >= u32(2 * pairs)) to.set(i, head[i]);
    }
    const float* own = angles + i64(blockIdx.x) * 2 * pairs;
    for (int pair = threadIdx.x; pair < pairs; pair += WARP) {
      const int low = first + (is_interleaved ? 2 * pair : pair);
      const int high = low + (is_interleaved ? 1 : pairs);
      const float x = head[low], y = head[high];
      const float cosine = own[pair], sine = own[pairs + pair];
      to.set(low, x * cosine - y * sine);
      to.set(high, y * cosine + x * sine);
    }
  }
};

// Mirrors ROPE_STORE.
struct RopeStore {
  Batch batch;
  KvLayer cache;
  View queries, keys, values;
  Norm query_norm, key_norm, value_norm;
  Rotation rotation;
};

extern "C" __global__ __launch_bounds__(WARP) void rope_store(const RopeStore task) {
  const int index = blockIdx.x, stored_head = int(blockIdx.y) - task.queries.heads;
  if (stored_head < 0) {
    const Vector query = task.queries.at(index, blockIdx.y);
    return task.rotation.apply(Normalized(query, task.query_norm), query);
  }
  const Token token = task.batch.tokens[index];
  const int head = stored_head % task.cache.heads;
  u8* entry = task.cache.entry(token, head, token.position);
  if (stored_head < task.cache.heads) {
    const Normalized key(task.keys.at(index, head), task.key_norm);
    task.rotation.apply(key, {entry, 0, task.keys.size, task.cache.dtype});
  } else {
    const Normalized value(task.values.at(index, head), task.value_norm);
    Rotation{}.apply(value, {entry + task.cache.value_offset, 0, task.values.size, task.cache.dtype});
  }
}
