// Attend in operators/attention.py: a softmax that goes through the KV cache a page at a time. So it
// needs no memory for scores, and reads only the positions that are live.

#include "gates.h"
#include "kv_pages.h"

// Mirrors Attend in operator_structs.py. `score_cap` is 0 for none.
struct Attend {
  const Threads* threads;
  Batch batch;
  KvLayer layer;
  View queries, out;
  double scale, score_cap;
  const float* sinks;
};

constexpr int low_halves_by_turns(int lane) { return lane / 2 + lane % 2 * LANES; }
constexpr int high_halves_by_turns(int lane) { return low_halves_by_turns(lane) + LANES / 2; }

// Each round interleaves the first half of the vectors with the second, and log2(LANES) rounds transpose them.
INLINE void transpose_square(Word (&vectors)[LANES]) {
  UNROLL for (int round = 1; round < LANES; round *= 2) {
    Word mixed[LANES];
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      mixed[2 * i] = shuffle<low_halves_by_turns>(vectors[i], vectors[i + LANES / 2]);
      mixed[2 * i + 1] = shuffle<high_halves_by_turns>(vectors[i], vectors[i + LANES / 2]);
    }
    UNROLL for (int i = 0; i < LANES; i++) vectors[i] = mixed[i];
  }
}

template <class Page>
class Attention {
  using Number = typename Page::Number;
  using Stored = typename Page::Stored;
  using KeyLines = typename Page::KeyLines;
  static constexpr int VECTORS = LINE / LANES, PADDED = Page::PADDED_VALUE;
  // Queries that share a key head go through a page together, so many in one thread, and of those
  // as many at a time as leave their sums in registers.
  static constexpr int MOST_QUERIES = 48, AT_ONCE = 6;

  // One query's softmax so far: its largest score, and its sums relative to that. It attends to the
  // positions from `first` to `last`.
  struct alignas(64) Query {
    float scores[PAGE_TOKENS], sums[PADDED], values[Page::PADDED_KEY];
    Real total;
    float largest;
    i64 first, last;
  };

  // The page at `position`. `next` is where the one after it starts, for prefetching.
  struct Source {
    const KeyLines* keys;
    const Page* page;
    const Page* next;
    i64 position;
  };

  const Attend& task;
  const i64 group = task.queries.heads / task.layer.heads;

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

  // Turns a query's scores, from slot `begin` to `end` of the page at `position`, into weights.
  INLINE void weigh(Query& query, i64 position, int begin, int end) const {
    end = round_up(end, LANES);
    if (const float cap = task.score_cap) {
      for (int i = begin; i < end; i += LANES) {
        store(query.scores + i, cap * activate(Activation::TANH, load<Real>(query.scores + i) / cap));
      }
    }
    const auto slot_of = [&](i64 other) INLINED { return int(max<i64>(min<i64>(other - position, end), begin)); };
    for (int i = begin; i < slot_of(query.first); i++) query.scores[i] = -INFINITE;
    for (int i = slot_of(query.last + 1); i < end; i++) query.scores[i] = -INFINITE;
    Real most = splat(query.largest);
    for (int i = begin; i < end; i += LANES) most = max(load<Real>(query.scores + i), most);
    const float largest = max_of_lanes(most);
    if (largest != query.largest) {
      const Real shrink = exponential(splat(query.largest - largest));
      for (int i = 0; i < PADDED; i += LANES) store(query.sums + i, load<Real>(query.sums + i) * shrink);
      query.total *= shrink;
      query.largest = largest;
    }
    Real total = query.total;
    for (int i = begin; i < end; i += LANES) {
      const Real weights = exponential(load<Real>(query.scores + i) - largest);
      store(query.scores + i, weights);
      total += weights;
    }
    query.total = total;
  }

  template <int N>
  NO_INLINE void attend_to_page(Query* queries, const Source& source) const {
    // Fewer queries take more lines, to have enough independent sums.
    constexpr int MOST_LINES = LANES == 16 ? 4 : N == 1 ? 4 : N <= 3 ? 2 : 1;
    constexpr int KEY_LINES = MOST_LINES, VALUE_LINES = min(MOST_LINES, PADDED / LINE & -(PADDED / LINE));
    const i64 first_live = max(queries[0].first - source.position, 0ll);
    const i64 end = min<i64>(queries[N - 1].last + 1 - source.position, PAGE_TOKENS);
    if (first_live >= end) return;
    const int begin = first_live / (KEY_LINES * LINE) * KEY_LINES * LINE;
    const Page& page = *source.page;
    for (int line = begin / LINE; line * LINE < end; line += KEY_LINES) {
      Real sums[N][KEY_LINES * VECTORS] = {};
      const auto values = [&](int n) INLINED { return queries[n].values; };
      accumulate<N, KEY_LINES, LINE, Page::PADDED_KEY * LINE>(values, source.keys[line][0], Page::KEY,
                                                              sizeof page.keys, sums);
      UNROLL for (int n = 0; n < N; n++) {
        UNROLL for (int v = 0; v < KEY_LINES * VECTORS; v++) {
          store(queries[n].scores + line * LINE + v * LANES, sums[n][v]);
        }
      }
    }
    for (int n = 0; n < N; n++) weigh(queries[n], source.position, begin, end);
    const i64 to_next_page = reinterpret_cast<i64>(source.next) - reinterpret_cast<i64>(page.rows);
    for (int at = 0; at < PADDED; at += VALUE_LINES * LINE) {
      Real sums[N][VALUE_LINES * VECTORS] = {};
      const auto weights = [&](int n) INLINED { return queries[n].scores + first_live; };
      accumulate<N, VALUE_LINES, Page::ROW, LINE>(weights, page.rows[first_live] + at, end - first_live,
                                                  to_next_page, sums);
      UNROLL for (int n = 0; n < N; n++) {
        UNROLL for (int v = 0; v < VALUE_LINES * VECTORS; v++) {
          float* to = queries[n].sums + at + v * LANES;
          store(to, load<Real>(to) + sums[n][v]);
        }
      }
    }
  }

  // A page that has only rows gets its keys transposed here, once for many queries.
  static NO_INLINE void transpose_keys(const Page& page, KeyLines* keys) {
    for (int slot = 0; slot < PAGE_TOKENS; slot += LANES) {
      for (int at = 0; at < Page::ROW; at += LANES) {
        Word square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = Word(Number::load_vector(page.rows[slot + i] + at));
        transpose_square(square);
        UNROLL for (int i = 0; i < LANES; i++) {
          Number::store_vector(keys[slot / LINE][at + i] + slot % LINE, Real(square[i]));
        }
      }
    }
  }

  void start_query(Query& query, i64 token, i64 head) const {
    query.last = task.batch.tokens[token].position;
    query.first = task.layer.window ? max(query.last + 1 - task.layer.window, 0ll) : 0;
    query.largest = task.sinks ? task.sinks[head] : -__FLT_MAX__;
    query.total = Real{task.sinks ? 1.f : 0.f};
    const float* values = task.queries.at(token, head);
    for (int i = 0; i < Page::KEY; i++) query.values[i] = values[i] * float(task.scale);
    for (float& sum : query.sums) sum = 0;
  }

  // Queries of one sequence. A key head's queries are numbered by token, and then by head.
  void attend(i64 key_head, i64 first, int count) const {
    Query queries[MOST_QUERIES];
    alignas(64) KeyLines transposed[Page::VALUES_ARE_KEYS ? PAGE_TOKENS / LINE : 1];
    for (int n = 0; n < count; n++) start_query(queries[n], (first + n) / group, key_head * group + (first + n) % group);
    const Token& sequence = task.batch.tokens[first / group];
    const i64 last = queries[count - 1].last;
    for (i64 position = queries[0].first / PAGE_TOKENS * PAGE_TOKENS; position <= last; position += PAGE_TOKENS) {
      const Page* page = &Page::of(task.layer, sequence, position, key_head);
      const bool is_last = position + PAGE_TOKENS > last;
      const Page* next = is_last ? page + 1 : &Page::of(task.layer, sequence, position + PAGE_TOKENS, key_head);
      if constexpr (Page::VALUES_ARE_KEYS) transpose_keys(*page, transposed);
      const Source source{Page::VALUES_ARE_KEYS ? transposed : page->keys, page, next, position};
      for (int n = 0; n < count;) {
        const int left = count - n, taken = left >= AT_ONCE ? AT_ONCE : min(left, 4);
        for_constants<AT_ONCE + 1>([&](auto size) INLINED {
          if constexpr (constexpr int N = decltype(size){}; N == AT_ONCE || (0 < N && N <= 4)) {
            if (taken == N) attend_to_page<N>(queries + n, source);
          }
        });
        n += taken;
      }
    }
    for (int n = 0; n < count; n++) {
      float* to = task.out.at((first + n) / group, key_head * group + (first + n) % group);
      const float inverse = 1 / sum_of_lanes(queries[n].total);
      for (int i = 0; i < Page::VALUE; i++) to[i] = queries[n].sums[i] * inverse;
    }
  }

 public:
  explicit Attention(const Attend& task) : task(task) {}

  int run() const {
    const i64 heads = task.layer.heads, queries = task.batch.size * group;
    const i64 share = max(heads * queries / task.threads->count, 1ll);
    const i64 each = share >= 2 * AT_ONCE ? min<i64>(share / (2 * AT_ONCE) * AT_ONCE, MOST_QUERIES) : share;
    const i64 pieces = ceil_div(queries, each);
    task.threads->for_each(heads * pieces, [&](i64 item) {
      const i64 end = min((item % pieces + 1) * each, queries);
      for (i64 first = item % pieces * each, stop; first < end; first = stop) {
        const Batch piece{task.batch.tokens, ceil_div(end, group)};
        stop = min(piece.end_of_sequence(first / group) * group, end);
        attend(item / pieces, first, stop - first);
      }
    });
    return true;
  }
};
