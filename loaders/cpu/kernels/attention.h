// Causal attention with grouped heads, from a layer's fused Q, K and V: rotary embedding, the KV
// cache, and a softmax that goes through the cache a page at a time. So it needs no memory for
// scores, and reads only the positions that are live.

#include "numbers.h"
#include "threads.h"

// Mirrors Attention in structs.py, which explains the fields.
struct Attention {
  const Threads* threads;
  float* qkv;
  i64 tokens;
  const i64* position;
  i64 query_heads, key_heads, is_interleaved;
  const float *angles, *query_norm, *key_norm;
  double epsilon, scale;
  void* cache;
  float* out;
};

// HEAD is the size of a head, and `Number` the KV cache's format.
template <int HEAD, class Number>
class CachedAttention {
  using Stored = typename Number::Stored;
  // A line is 16 positions of one dimension of the keys, or 16 dimensions of one position's value.
  static constexpr int LINE = 16, VECTORS = LINE / LANES, PAGE_TOKENS = 128, PADDED = round_up(HEAD, LINE);
  // Queries that share a key head go through a page together, so many in one thread, and of those
  // as many at a time as leave their sums in registers.
  static constexpr int MOST_QUERIES = 48, AT_ONCE = 6;

  // The cache is [position / PAGE_TOKENS][key head] of these, so that it grows at its end.
  struct Page {
    Stored keys[PAGE_TOKENS / LINE][PADDED][LINE];
    Stored values[PAGE_TOKENS][PADDED];
  };

  // One query's softmax so far: its largest score, and its sums relative to that.
  struct alignas(64) Query {
    float scores[PAGE_TOKENS], sums[PADDED], values[PADDED];
    Real total;
    float largest;
    i64 position;
  };

  const Attention& task;
  const i64 start = *task.position, group = task.query_heads / task.key_heads;

  float* head_of(i64 token, i64 head) const {
    return task.qkv + (token * (task.query_heads + 2 * task.key_heads) + head) * HEAD;
  }

  Page& page_of(i64 position, i64 key_head) const {
    return static_cast<Page*>(task.cache)[position / PAGE_TOKENS * task.key_heads + key_head];
  }

  INLINE void rotate(const float* head, const float* norm, i64 position, float* __restrict to) const {
    constexpr int HALF = HEAD / 2;
    float values[HEAD];
    if (task.is_interleaved) {
      for (int i = 0; i < HALF; i++) values[i] = head[2 * i], values[HALF + i] = head[2 * i + 1];
    } else {
      __builtin_memcpy(values, head, sizeof values);
    }
    if (norm) rms_norm(values, norm, task.epsilon, HEAD, values);
    const float *cosines = task.angles + position * HEAD, *sines = cosines + HALF;
    for (int i = 0; i < HALF; i++) {
      to[i] = values[i] * cosines[i] - values[HALF + i] * sines[i];
      to[HALF + i] = values[HALF + i] * cosines[i] + values[i] * sines[i];
    }
  }

  void add_to_cache(i64 token, i64 key_head) const {
    const i64 position = start + token, slot = position % PAGE_TOKENS;
    Page& page = page_of(position, key_head);
    float key[PADDED] = {}, value[PADDED] = {};
    rotate(head_of(token, task.query_heads + key_head), task.key_norm, position, key);
    __builtin_memcpy(value, head_of(token, task.query_heads + task.key_heads + key_head), HEAD * sizeof(float));
    Stored narrow[PADDED];
    for (int i = 0; i < PADDED; i += LANES) {
      Number::store_vector(narrow + i, load<Real>(key + i));
      Number::store_vector(page.values[slot] + i, load<Real>(value + i));
    }
    for (int i = 0; i < HEAD; i++) page.keys[slot / LINE][i][slot % LINE] = narrow[i];
  }

  // For N queries and LINES lines: sums += factors[step] * lines[step], over `steps` steps.
  // One query alone waits for memory, so it prefetches what lies `ahead` bytes further on.
  template <int N, int LINES, int STEP_STRIDE, int LINE_STRIDE, class Factors>
  static INLINE void accumulate(const Factors& factors, const Stored* lines, int steps, i64 ahead,
                                Real (&sums)[N][LINES * VECTORS]) {
    _Pragma("GCC unroll 2") for (i64 step = 0; step < steps; step++) {
      Real loaded[LINES * VECTORS];
      UNROLL for (int v = 0; v < LINES * VECTORS; v++) {
        const Stored* from = lines + step * STEP_STRIDE + v / VECTORS * LINE_STRIDE + v % VECTORS * LANES;
        if (N < AT_ONCE && v % VECTORS == 0) prefetch(reinterpret_cast<const u8*>(from) + ahead);
        loaded[v] = Number::load_vector(from);
      }
      UNROLL for (int n = 0; n < N; n++) {
        const Real factor = splat(factors(n)[step]);
        UNROLL for (int v = 0; v < LINES * VECTORS; v++) sums[n][v] = multiply_add(factor, loaded[v], sums[n][v]);
      }
    }
  }

  // Turns a query's scores, of which the first `live` count, into weights.
  static INLINE void weigh(Query& query, i64 live, int count) {
    const int padded = round_up(count, LANES);
    for (int i = max(min<i64>(live, padded), 0ll); i < padded; i++) query.scores[i] = -INFINITE;
    Real most = splat(query.largest);
    for (int i = 0; i < padded; i += LANES) most = max(load<Real>(query.scores + i), most);
    const float largest = max_of_lanes(most);
    if (largest != query.largest) {
      const Real shrink = exponential(splat(query.largest - largest));
      for (int i = 0; i < PADDED; i += LANES) store(query.sums + i, load<Real>(query.sums + i) * shrink);
      query.total *= shrink, query.largest = largest;
    }
    Real total = query.total;
    for (int i = 0; i < padded; i += LANES) {
      const Real weights = exponential(load<Real>(query.scores + i) - largest);
      store(query.scores + i, weights);
      total += weights;
    }
    query.total = total;
  }

  template <int N>
  NO_INLINE void attend_to_page(Query* queries, const Page& page, i64 first) const {
    const int count = min<i64>(queries[N - 1].position + 1 - first, PAGE_TOKENS);
    // Fewer queries take more lines, to have enough independent sums.
    constexpr int MOST_LINES = LANES == 16 ? 4 : N == 1 ? 4 : N <= 3 ? 2 : 1;
    constexpr int KEY_LINES = MOST_LINES, VALUE_LINES = min(MOST_LINES, PADDED / LINE & -(PADDED / LINE));
    for (int line = 0; line * LINE < count; line += KEY_LINES) {
      Real sums[N][KEY_LINES * VECTORS] = {};
      const auto values = [&](int n) INLINED { return queries[n].values; };
      accumulate<N, KEY_LINES, LINE, PADDED * LINE>(values, page.keys[line][0], HEAD, sizeof page.keys, sums);
      UNROLL for (int n = 0; n < N; n++) {
        UNROLL for (int v = 0; v < KEY_LINES * VECTORS; v++) {
          store(queries[n].scores + line * LINE + v * LANES, sums[n][v]);
        }
      }
    }
    for (int n = 0; n < N; n++) weigh(queries[n], queries[n].position + 1 - first, count);
    const i64 to_next_keys = task.key_heads * sizeof page - sizeof page.keys;
    for (int at = 0; at < PADDED; at += VALUE_LINES * LINE) {
      Real sums[N][VALUE_LINES * VECTORS] = {};
      const auto weights = [&](int n) INLINED { return queries[n].scores; };
      accumulate<N, VALUE_LINES, PADDED, LINE>(weights, page.values[0] + at, count, to_next_keys, sums);
      UNROLL for (int n = 0; n < N; n++) {
        UNROLL for (int v = 0; v < VALUE_LINES * VECTORS; v++) {
          float* to = queries[n].sums + at + v * LANES;
          store(to, load<Real>(to) + sums[n][v]);
        }
      }
    }
  }

  // A key head's queries are numbered by token, and then by head.
  void attend(i64 key_head, i64 first, int count) const {
    Query queries[MOST_QUERIES];
    for (int n = 0; n < count; n++) {
      Query& query = queries[n];
      const i64 token = (first + n) / group;
      query.position = start + token, query.largest = -__FLT_MAX__, query.total = Real{};
      rotate(head_of(token, key_head * group + (first + n) % group), task.query_norm, query.position, query.values);
      for (int i = 0; i < HEAD; i++) query.values[i] *= float(task.scale);
      for (float& sum : query.sums) sum = 0;
    }
    for (i64 position = 0; position <= queries[count - 1].position; position += PAGE_TOKENS) {
      const Page& page = page_of(position, key_head);
      for (int n = 0; n < count;) {
        const int left = count - n, taken = left >= AT_ONCE ? AT_ONCE : min(left, 4);
        for_constants<AT_ONCE + 1>([&](auto size) INLINED {
          if constexpr (constexpr int N = decltype(size){}; N == AT_ONCE || (0 < N && N <= 4)) {
            if (taken == N && position <= queries[n + N - 1].position) attend_to_page<N>(queries + n, page, position);
          }
        });
        n += taken;
      }
    }
    for (int n = 0; n < count; n++) {
      float* to = task.out + ((first + n) / group * task.query_heads + key_head * group + (first + n) % group) * HEAD;
      const float inverse = 1 / sum_of_lanes(queries[n].total);
      for (int i = 0; i < HEAD; i++) to[i] = queries[n].sums[i] * inverse;
    }
  }

 public:
  explicit CachedAttention(const Attention& task) : task(task) {}

  void run() const {
    const Threads& threads = *task.threads;
    const i64 heads = task.key_heads, queries = task.tokens * group;
    threads.for_each(heads, [&](i64 head) {
      for (i64 token = 0; token < task.tokens; token++) add_to_cache(token, head);
    });
    const i64 share = max(heads * queries / (2 * threads.count), 1ll);
    const i64 each = share >= AT_ONCE ? min<i64>(share / AT_ONCE * AT_ONCE, MOST_QUERIES) : share;
    const i64 pieces = ceil_div(queries, each);
    threads.for_each(heads * pieces, [&](i64 item) {
      const i64 first = item % pieces * each;
      attend(item / pieces, first, min(each, queries - first));
    });
  }
};
