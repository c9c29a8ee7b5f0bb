// The operators of operators/indexer.py. Each struct mirrors one in operator_structs.py.

struct IndexLayer {
  i64 offset;
  int size, block_tokens, kept_blocks;

  DEVICE float* row(const Token& token, u32 position, int index) const {
    return reinterpret_cast<float*>(token.full_pages[position / PAGE_TOKENS] + offset) + index * size;
  }

  DEVICE float* key_of_token(const Token& token, u32 position) const { return row(token, position, position % PAGE_TOKENS); }

  DEVICE float* key_of_block(const Token& token, int block) const {
    const u32 last = (block + 1) * block_tokens - 1;
    return row(token, last, PAGE_TOKENS + last % PAGE_TOKENS / block_tokens);
  }

  DEVICE int complete_blocks(const Token& token) const { return u32(token.position + 1) / block_tokens; }
};

struct IndexStore {
  Batch batch;
  IndexLayer cache;
  View queries, keys;
  Norm query_norm, key_norm;
  Rotation rotation, block_rotation;
};

// The grid's x is the token, and y a head of its queries, or after those its key.
extern "C" __global__ __launch_bounds__(WARP) void index_store(const IndexStore task) {
  const int index = blockIdx.x;
  if (blockIdx.y < task.queries.heads) {
    const Vector query = task.queries.at(index, blockIdx.y);
    return task.rotation.apply(Normalized(query, task.query_norm), query);
  }
  const IndexLayer& cache = task.cache;
  const Token token = task.batch.tokens[index];
  const u32 position = token.position;
  for (int i = threadIdx.x; i < cache.size; i += WARP) cache.key_of_token(token, position)[i] = task.keys.at(index)[i];
  if ((position + 1) % cache.block_tokens) return;
  const Vector mean = {cache.key_of_block(token, position / cache.block_tokens), 0, cache.size, Dtype::FLOAT32};
  for (int i = threadIdx.x; i < cache.size; i += WARP) {
    float sum = 0;
    for (int back = cache.block_tokens - 1; back >= 0; back--) {
      // Another thread block may not yet have stored a key of this step.
      const bool is_in_step = back <= index && task.batch.share_sequence(index - back, index);
      sum += is_in_step ? task.keys.at(index - back)[i] : cache.key_of_token(token, position - back)[i];
    }
    mean.set(i, __fdividef(sum, cache.block_tokens));
  }
  task.block_rotation.apply(Normalized(mean, task.key_norm), mean);
}

struct ScoreBlocks {
  Batch batch;
  IndexLayer cache;
  View queries, scores;
  int first;
};

// The grid's x is the token. A warp takes one block at a time, and those of y's thread blocks take turns.
extern "C" __global__ void score_blocks(const ScoreBlocks task) {
  const int index = task.first + blockIdx.x;
  const int lane = threadIdx.x % WARP;
  const int warps = blockDim.x / WARP;
  const Token token = task.batch.tokens[index];
  const int blocks = task.cache.complete_blocks(token);
  if (blocks <= task.cache.kept_blocks) return;
  for (int block = blockIdx.y * warps + threadIdx.x / WARP; block < blocks; block += gridDim.y * warps) {
    const float* key = task.cache.key_of_block(token, block);
    float score = 0;
    for (int head = 0; head < task.queries.heads; head++) {
      const Vector query = task.queries.at(index, head);
      float dot = 0;
      for (int i = lane; i < task.cache.size; i += WARP) dot = fmaf(query[i], key[i], dot);
      score += fmaxf(sum_in_warp(dot), 0);
    }
    if (lane == 0) task.scores.at(blockIdx.x).set(block, score);
  }
}

struct ChooseBlocks {
  Batch batch;
  IndexLayer cache;
  View scores;
  u32* mask;
  int mask_words, first;
};

// A thread block takes a token. It finds, a bit at a time, a rank that exactly the kept blocks reach.
extern "C" __global__ __launch_bounds__(1024) void choose_blocks(const ChooseBlocks task) {
  const int index = task.first + blockIdx.x;
  const int wanted = task.cache.kept_blocks;
  const int blocks = task.cache.complete_blocks(task.batch.tokens[index]);
  const Vector scores = task.scores.at(blockIdx.x);
  u64 least = 0;
  for (int bit = 63, reaching = blocks; reaching > wanted; bit--) {
    const u64 tried = least | u64(1) << bit;
    float own = 0;
    for (int block = threadIdx.x; block < blocks; block += blockDim.x) own += rank_key(scores[block], block) >= tried;
    const int count = sum_in_block(own);
    if (count < wanted) continue;
    least = tried;
    reaching = count;
  }
  // As in NumPy's form, it fills whole words of 64 bits.
  for (int word = threadIdx.x; word < blocks / 64 * 2 + 2; word += blockDim.x) {
    u32 bits = ~0u;
    for (int block = 32 * word; blocks > wanted && block < min(32 * word + 32, blocks); block++) {
      if (rank_key(scores[block], block) < least) bits ^= 1u << block % 32;
    }
    task.mask[i64(index) * task.mask_words + word] = bits;
  }
}
