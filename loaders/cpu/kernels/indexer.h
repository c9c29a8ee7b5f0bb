// The operators of operators/indexer.py, which explains them.

#include "kv_pages.h"

// Mirrors IndexLayer in operator_structs.py.
struct IndexLayer {
  i64 size, block_tokens, kept_blocks, offset;

  float* row(const Token& token, i64 position, i64 index) const {
    return reinterpret_cast<float*>(token.full_pages[position / PAGE_TOKENS] + offset) + index * size;
  }

  float* key_of_token(const Token& token, i64 position) const { return row(token, position, position % PAGE_TOKENS); }

  float* key_of_block(const Token& token, i64 block) const {
    const i64 last = (block + 1) * block_tokens - 1;
    return row(token, last, PAGE_TOKENS + last % PAGE_TOKENS / block_tokens);
  }

  i64 complete_blocks(const Token& token) const { return (token.position + 1) / block_tokens; }
};

// Mirrors IndexStore in operator_structs.py.
struct IndexStore {
  const Threads* threads;
  Batch batch;
  IndexLayer layer;
  View queries, keys;
  Norm query_norm, key_norm;
  Rotation rotation, block_rotation;
};

INLINE void store_block_key(const IndexStore& task, i64 index) {
  const IndexLayer& layer = task.layer;
  const Token& token = task.batch.tokens[index];
  float* mean = layer.key_of_block(token, token.position / layer.block_tokens);
  for (i64 i = 0; i < layer.size; i++) mean[i] = 0;
  for (i64 back = layer.block_tokens - 1; back >= 0; back--) {
    // Another thread may not yet have stored a key of this step.
    const bool is_in_step = back <= index && task.batch.tokens[index - back].full_pages == token.full_pages;
    const float* key = is_in_step ? task.keys.at(index - back) : layer.key_of_token(token, token.position - back);
    for (i64 i = 0; i < layer.size; i++) mean[i] += key[i];
  }
  for (i64 i = 0; i < layer.size; i++) mean[i] /= layer.block_tokens;
  copy_normalized(mean, task.key_norm, layer.size, mean);
  task.block_rotation.apply(index, mean);
}

EXPORT int index_store(const IndexStore& task) {
  const IndexLayer& layer = task.layer;
  task.threads->for_each_row(task.batch.size, task.queries.heads * layer.size * 8, [&](i64 index) {
    for (i64 head = 0; head < task.queries.heads; head++) {
      float* query = task.queries.at(index, head);
      copy_normalized(query, task.query_norm, layer.size, query);
      task.rotation.apply(index, query);
    }
    const Token& token = task.batch.tokens[index];
    __builtin_memcpy(layer.key_of_token(token, token.position), task.keys.at(index), layer.size * sizeof(float));
    if ((token.position + 1) % layer.block_tokens == 0) store_block_key(task, index);
  });
  return true;
}

// Mirrors ScoreBlocks in operator_structs.py.
struct ScoreBlocks {
  const Threads* threads;
  Batch batch;
  IndexLayer layer;
  i64 first, tokens;
  View queries, scores;
};

// An item is a few blocks, whose keys stay in the L1 cache for all tokens.
EXPORT int score_blocks(const ScoreBlocks& task) {
  constexpr i64 BLOCKS_AT_ONCE = 16;
  const IndexLayer& layer = task.layer;
  const Token* tokens = task.batch.tokens + task.first;
  i64 most = 0;
  for (i64 row = 0; row < task.tokens; row++) most = max(most, layer.complete_blocks(tokens[row]));
  if (most <= layer.kept_blocks) return true;
  const i64 cost = BLOCKS_AT_ONCE * task.tokens * task.queries.heads * layer.size;
  task.threads->for_each_row(ceil_div(most, BLOCKS_AT_ONCE), cost, [&](i64 item) {
    for (i64 row = 0; row < task.tokens; row++) {
      const i64 blocks = layer.complete_blocks(tokens[row]);
      if (blocks <= layer.kept_blocks) continue;
      for (i64 block = item * BLOCKS_AT_ONCE; block < min((item + 1) * BLOCKS_AT_ONCE, blocks); block++) {
        const float* key = layer.key_of_block(tokens[row], block);
        float score = 0;
        for (i64 head = 0; head < task.queries.heads; head++) {
          score += max(dot_product(task.queries.at(task.first + row, head), key, layer.size), 0.f);
        }
        task.scores.at(row)[block] = score;
      }
    }
  });
  return true;
}

// Mirrors ChooseBlocks in operator_structs.py.
struct ChooseBlocks {
  const Threads* threads;
  Batch batch;
  IndexLayer layer;
  i64 first, tokens;
  View scores;
  u8* mask;
  i64 mask_bytes;
};

// No score is negative, so its bits order as it does. No two blocks have the same rank.
INLINE i64 rank_of_block(const float* scores, i64 block) {
  return i64(load<u32>(scores + block) & 0x7fffffff) << 32 | u32(~block);
}

// A rank that exactly `wanted` blocks reach, found a bit at a time.
INLINE i64 least_kept_rank(const float* scores, i64 blocks, i64 wanted) {
  i64 least = 0;
  for (i64 bit = 62, reaching = blocks; reaching > wanted; bit--) {
    const i64 tried = least | 1ll << bit;
    i64 count = 0;
    for (i64 block = 0; block < blocks; block++) count += rank_of_block(scores, block) >= tried;
    if (count < wanted) continue;
    least = tried;
    reaching = count;
  }
  return least;
}

EXPORT int choose_blocks(const ChooseBlocks& task) {
  const IndexLayer& layer = task.layer;
  const Token* tokens = task.batch.tokens + task.first;
  const i64 cost = 16 * layer.complete_blocks(tokens[task.tokens - 1]);
  task.threads->for_each_row(task.tokens, cost, [&](i64 row) {
    const i64 blocks = layer.complete_blocks(tokens[row]);
    u8* mask = task.mask + (task.first + row) * task.mask_bytes;
    __builtin_memset(mask, 0xff, round_up(blocks + 1, 64) / 8);
    if (blocks <= layer.kept_blocks) return;
    const float* scores = task.scores.at(row);
    const i64 least = least_kept_rank(scores, blocks, layer.kept_blocks);
    for (i64 block = 0; block < blocks; block++) {
      if (rank_of_block(scores, block) < least) mask[block / 8] ^= 1 << block % 8;
    }
  });
  return true;
}
