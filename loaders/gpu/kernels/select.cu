// Argmax and top-k of logits, on the GPU.

// Finishes a fused argmax by replacing each key (see ranking.cu) with its index.
extern "C" __global__ void keys_to_ids(u64* keys, int count) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) keys[index] = index_of_key(keys[index]);
}

DEVICE u64 best_in_block(u64 key) { return reduce_in_block<u64, best_in_warp>(key); }

// One thread block per token. Each thread keeps the maximum of its own stripe of the logits. When
// that one is selected, the whole block searches the stripe for the next largest.
extern "C" __global__ __launch_bounds__(1024) void top_k(const float* all_logits, int rows, int k,
                                                         float* values, i64* ids) {
  const float* logits = all_logits + i64(blockIdx.x) * rows;
  const u32 threads = blockDim.x;
  u64 own_best = 0;
  for (u32 row = threadIdx.x; row < rows; row += threads) {
    own_best = max(own_best, rank_key(logits[row], row));
  }
  for (int place = 0; place < k; place++) {
    const u64 taken = best_in_block(own_best);
    const u32 winner = index_of_key(taken), stripe = winner % threads;
    if (threadIdx.x == 0) {
      ids[i64(blockIdx.x) * k + place] = winner;
      if (values) values[i64(blockIdx.x) * k + place] = logits[winner];
    }
    u64 next = 0;
    for (u32 row = stripe + threadIdx.x * threads; row < rows; row += threads * threads) {
      const u64 key = rank_key(logits[row], row);
      if (key < taken) next = max(next, key);
    }
    next = best_in_block(next);
    if (threadIdx.x == stripe) own_best = next;
  }
}

// A single-threaded top-k, for a GPU on which top_k fails its self-test.
extern "C" __global__ __launch_bounds__(1024) void plain_top_k(const float* all_logits, int rows,
                                                               int k, float* values, i64* ids) {
  if (threadIdx.x > 0) return;
  const float* logits = all_logits + i64(blockIdx.x) * rows;
  u64 taken = 0;
  for (int place = 0; place < k; place++) {
    u64 best = 0;
    for (int row = 0; row < rows; row++) {
      const u64 key = rank_key(logits[row], row);
      if (place == 0 || key < taken) best = max(best, key);
    }
    taken = best;
    ids[i64(blockIdx.x) * k + place] = index_of_key(taken);
    if (values) values[i64(blockIdx.x) * k + place] = logits[index_of_key(taken)];
  }
}
