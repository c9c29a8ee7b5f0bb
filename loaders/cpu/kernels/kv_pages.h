// The layout of the KV cache, and the operator that writes it: RopeStore in operators/attention.py.

#include "batch.h"

// PAGE_TOKENS and HEAD_MULTIPLE in operators/batch.py. A line is 16 positions of one dimension of
// the keys, or 16 dimensions of one position's value.
constexpr int PAGE_TOKENS = 128, LINE = 16;

// Mirrors KvLayer in operator_structs.py. `window` is 0 for full attention.
struct KvLayer {
  i64 heads, offset, window;
};

// One head's part of a page, for keys of KEY numbers and values of VALUE, in the format `Number`.
template <int KEY_SIZE, int VALUE_SIZE, bool SHARED, class Format>
struct Page {
  using Number = Format;
  using Stored = typename Number::Stored;
  static constexpr int KEY = KEY_SIZE, VALUE = VALUE_SIZE;
  static constexpr int PADDED_KEY = round_up(KEY, LINE), PADDED_VALUE = round_up(VALUE, LINE);
  // Where values are the start of their keys, only the rows are stored, and they hold whole keys.
  static constexpr bool VALUES_ARE_KEYS = SHARED;
  static constexpr int ROW = VALUES_ARE_KEYS ? PADDED_KEY : PADDED_VALUE;
  using KeyLines = Stored[PADDED_KEY][LINE];

  KeyLines keys[VALUES_ARE_KEYS ? 0 : PAGE_TOKENS / LINE];
  Stored rows[PAGE_TOKENS][ROW];

  static Page& of(const KvLayer& layer, const Token& token, i64 position, i64 head) {
    u8* page = (layer.window ? token.sliding_pages : token.full_pages)[position / PAGE_TOKENS];
    return reinterpret_cast<Page*>(page + layer.offset)[head];
  }
};

// Mirrors RopeStore in operator_structs.py.
struct RopeStore {
  const Threads* threads;
  Batch batch;
  KvLayer layer;
  View queries, keys, values;
  Norm query_norm, key_norm, value_norm;
  // RoPE's pairs, of which there may be none, start at dimension `first_rotated`.
  const float* angles;
  i64 pairs, first_rotated, is_interleaved;
};

// `to` may be `head`.
INLINE void copy_normalized(const float* head, const Norm& norm, i64 size, float* to) {
  if (norm.weights) return rms_norm(head, norm.weights, norm.epsilon, size, to);
  if (to != head) __builtin_memcpy(to, head, size * sizeof(float));
}

template <int STEP>
INLINE void rotate_pairs(float* __restrict low, i64 apart, const float* __restrict cosines, i64 pairs) {
  const float* sines = cosines + pairs;
  for (i64 pair = 0; pair < pairs; pair++) {
    const float a = low[STEP * pair], b = low[STEP * pair + apart];
    low[STEP * pair] = a * cosines[pair] - b * sines[pair];
    low[STEP * pair + apart] = b * cosines[pair] + a * sines[pair];
  }
}

INLINE void rotate(const RopeStore& task, i64 token, float* head) {
  const float* cosines = task.angles + token * 2 * task.pairs;
  float* first = head + task.first_rotated;
  task.is_interleaved ? rotate_pairs<2>(first, 1, cosines, task.pairs)
                      : rotate_pairs<1>(first, task.pairs, cosines, task.pairs);
}

template <class Page>
void store_in_cache(const RopeStore& task, i64 token, i64 head) {
  const Token& own = task.batch.tokens[token];
  Page& page = Page::of(task.layer, own, own.position, head);
  const i64 slot = own.position % PAGE_TOKENS;
  const auto narrow = [](const float* numbers, int count, typename Page::Stored* to) INLINED {
    for (int i = 0; i < count; i += LANES) Page::Number::store_vector(to + i, load<Real>(numbers + i));
  };
  float key[Page::PADDED_KEY] = {};
  copy_normalized(task.keys.at(token, head), task.key_norm, Page::KEY, key);
  rotate(task, token, key);
  if constexpr (Page::VALUES_ARE_KEYS) {
    narrow(key, Page::PADDED_KEY, page.rows[slot]);
  } else {
    typename Page::Stored narrow_key[Page::PADDED_KEY];
    narrow(key, Page::PADDED_KEY, narrow_key);
    for (int i = 0; i < Page::KEY; i++) page.keys[slot / LINE][i][slot % LINE] = narrow_key[i];
    float value[Page::PADDED_VALUE] = {};
    copy_normalized(task.values.at(token, head), task.value_norm, Page::VALUE, value);
    narrow(value, Page::PADDED_VALUE, page.rows[slot]);
  }
}

// An item is one head of a line's worth of tokens, so that threads seldom write the same line.
template <class Page>
int rope_and_store(const RopeStore& task) {
  const i64 query_heads = task.queries.heads, heads = query_heads + (task.keys.data ? task.layer.heads : 0);
  const i64 tokens = task.batch.size, cost = min<i64>(tokens, LINE) * Page::KEY * 8;
  task.threads->for_each_row(ceil_div(tokens, LINE) * heads, cost, [&](i64 item) {
    const i64 head = item % heads, first = item / heads * LINE;
    for (i64 token = first; token < min(first + LINE, tokens); token++) {
      if (head < query_heads) {
        float* query = task.queries.at(token, head);
        copy_normalized(query, task.query_norm, Page::KEY, query);
        rotate(task, token, query);
      } else {
        store_in_cache<Page>(task, token, head - query_heads);
      }
    }
  });
  return true;
}
