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

  static constexpr bool IS_SCALED = __is_same(Number, ScaledFloat16);

  // The biased exponents of each position's scales.
  u8 key_exponents[IS_SCALED ? PAGE_TOKENS : 0], value_exponents[IS_SCALED ? PAGE_TOKENS : 0];
  KeyLines keys[VALUES_ARE_KEYS ? 0 : PAGE_TOKENS / LINE];
  Stored rows[PAGE_TOKENS][ROW];

  static Page& of(const KvLayer& layer, const Token& token, i64 position, i64 head) {
    u8* page = (layer.window ? token.sliding_pages : token.full_pages)[position / PAGE_TOKENS];
    return reinterpret_cast<Page*>(page + layer.offset)[head];
  }
};

template <int STEP>
INLINE void rotate_pairs(float* __restrict low, i64 apart, const float* __restrict cosines, i64 pairs) {
  const float* sines = cosines + pairs;
  for (i64 pair = 0; pair < pairs; pair++) {
    const float a = low[STEP * pair];
    const float b = low[STEP * pair + apart];
    low[STEP * pair] = a * cosines[pair] - b * sines[pair];
    low[STEP * pair + apart] = b * cosines[pair] + a * sines[pair];
  }
}

// Mirrors Rotation in operator_structs.py. Its pairs, of which there may be none, start at dimension `first`.
struct Rotation {
  const float* angles;
  i64 pairs, first, is_interleaved;

  INLINE void apply(i64 token, float* head) const {
    const float* cosines = angles + token * 2 * pairs;
    is_interleaved ? rotate_pairs<2>(head + first, 1, cosines, pairs) : rotate_pairs<1>(head + first, pairs, cosines, pairs);
  }
};

// Mirrors RopeStore in operator_structs.py.
struct RopeStore {
  const Threads* threads;
  Batch batch;
  KvLayer layer;
  View queries, keys, values;
  Norm query_norm, key_norm, value_norm;
  Rotation rotation;
};

// `to` may be `head`.
INLINE void copy_normalized(const float* head, const Norm& norm, i64 size, float* to) {
  if (norm.weights) return rms_norm(head, norm.weights, norm.epsilon, size, to);
  if (to != head) __builtin_memcpy(to, head, size * sizeof(float));
}

// The biased exponent of a key's or a value's scale, as in `scale_exponents` of operators/kv_pages.py.
INLINE u32 scale_exponent(const float* numbers, int count) {
  const float largest = largest_magnitude(numbers, count);
  if (0x1p-4f <= largest && largest < 0x1p15f) return 127;
  return max(int(load<u32>(&largest) >> 23) - 14, 1);
}

// Converts COUNT numbers to the page's format. With a scaled one, it sets `exponents[slot]`.
template <class Page, int COUNT>
INLINE void narrow(const float* numbers, typename Page::Stored* to, u8* exponents, i64 slot) {
  float factor = 1;
  if constexpr (Page::IS_SCALED) {
    exponents[slot] = scale_exponent(numbers, COUNT);
    factor = power_of_two(254 - exponents[slot]);
  }
  for (int i = 0; i < COUNT; i += LANES) Page::Number::store_vector(to + i, load<Real>(numbers + i) * factor);
}

template <class Page>
void store_in_cache(const RopeStore& task, i64 token, i64 head) {
  const Token& own = task.batch.tokens[token];
  Page& page = Page::of(task.layer, own, own.position, head);
  const i64 slot = own.position % PAGE_TOKENS;
  float key[Page::PADDED_KEY] = {};
  copy_normalized(task.keys.at(token, head), task.key_norm, Page::KEY, key);
  task.rotation.apply(token, key);
  if constexpr (Page::VALUES_ARE_KEYS) {
    narrow<Page, Page::PADDED_KEY>(key, page.rows[slot], page.key_exponents, slot);
  } else {
    typename Page::Stored narrow_key[Page::PADDED_KEY];
    narrow<Page, Page::PADDED_KEY>(key, narrow_key, page.key_exponents, slot);
    for (int i = 0; i < Page::KEY; i++) page.keys[slot / LINE][i][slot % LINE] = narrow_key[i];
    float value[Page::PADDED_VALUE] = {};
    copy_normalized(task.values.at(token, head), task.value_norm, Page::VALUE, value);
    narrow<Page, Page::PADDED_VALUE>(value, page.rows[slot], page.value_exponents, slot);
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
        task.rotation.apply(token, query);
      } else {
        store_in_cache<Page>(task, token, head - query_heads);
      }
    }
  });
  return true;
}
