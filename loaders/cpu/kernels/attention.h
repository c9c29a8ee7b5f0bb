// Attend in operators/attention.py: a softmax that goes through the KV cache a page at a time. So it
// needs no memory for scores, and reads only the positions that are live.
//
// Positions are cut into segments at fixed places. Each segment gets a softmax of its own, and those
// are merged in order. So threads can share out one query's segments, as in flash-decoding, and the
// result has the same bits however they do it, and whatever else is in the batch.

#include "array.h"
#include "gates.h"
#include "kv_pages.h"

// Mirrors Attend in operator_structs.py. `score_cap` is 0 for none.
struct Attend {
  const Threads* threads;
  Batch batch;
  KvLayer layer;
  View queries, out;
  double scale, score_cap;
  View sinks, relative_queries;
  const float* relative_keys;
  i64 relative_extent;
  const u8* block_mask;
  i64 mask_bytes, block_tokens;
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

  static constexpr int SEGMENT_TOKENS = 2 * PAGE_TOKENS;
  // The most memory for the softmaxes of segments that wait to be merged.
  static constexpr i64 MOST_WAITING_BYTES = 32 << 20;

  // A softmax over some positions: its largest score, and its sums relative to that.
  struct alignas(64) Softmax {
    float sums[PADDED];
    Real total;
    float largest;

    void clear() {
      for (float& sum : sums) sum = 0;
      total = Real{};
      largest = -__FLT_MAX__;
    }

    void merge(const Softmax& other) {
      const float common = max(other.largest, largest);
      const Real own_factor = exponential(splat(largest - common));
      const Real other_factor = exponential(splat(other.largest - common));
      for (int i = 0; i < PADDED; i += LANES) {
        store(sums + i, multiply_add(load<Real>(other.sums + i), other_factor, load<Real>(sums + i) * own_factor));
      }
      total = multiply_add(other.total, other_factor, total * own_factor);
      largest = common;
    }
  };

  // A query, with its softmax in the present segment. It attends to the positions from `first` to `last`.
  struct Query : Softmax {
    alignas(64) float scores[PAGE_TOKENS];
    float values[Page::PADDED_KEY];
    i64 first, last;
    const float* relative;
    const u8* block_mask;

    bool sees_block(i64 block) const { return block_mask[block / 8] >> block % 8 & 1; }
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
  // Where threads share out a query's segments: into how many spans, and the softmax of each
  // [token][head][segment], counted from the query's first.
  i64 spans = 1, most_segments = 0;
  Array<Softmax> waiting;

  // For N queries and LINES lines: sums += factors[step] * lines[step], over `steps` steps.
  // It prefetches what lies `ahead` bytes further on.
  template <int N, int LINES, int STEP_STRIDE, int LINE_STRIDE, class Factors>
  static INLINE void accumulate(const Factors& factors, const Stored* lines, int steps, i64 ahead,
                                Real (&sums)[N][LINES * VECTORS]) {
    _Pragma("GCC unroll 2") for (i64 step = 0; step < steps; step++) {
      Real loaded[LINES * VECTORS];
      UNROLL for (int v = 0; v < LINES * VECTORS; v++) {
        const Stored* from = lines + step * STEP_STRIDE + v / VECTORS * LINE_STRIDE + v % VECTORS * LANES;
        if (v % VECTORS == 0) prefetch_near(reinterpret_cast<const u8*>(from) + ahead);
        loaded[v] = Number::load_vector(from);
      }
      UNROLL for (int n = 0; n < N; n++) {
        const Real factor = splat(factors(n)[step]);
        UNROLL for (int v = 0; v < LINES * VECTORS; v++) sums[n][v] = multiply_add(factor, loaded[v], sums[n][v]);
      }
    }
  }

  // Applies the scales of the keys or of the values, from `slot` on.
  static INLINE Real scaled(Real numbers, const u8* exponents, int slot) {
    if constexpr (Page::IS_SCALED) return numbers * Real(load_widened<u8>(exponents + slot) << 23);
    return numbers;
  }

  // The relative keys have a line of zeros at each end, for a vector that only partly overlaps them.
  INLINE void add_relative_scores(Query& query, i64 position, int begin, int end) const {
    const i64 extent = task.relative_extent;
    for (int i = begin; i < end; i += LANES) {
      const i64 column = extent - 1 - (query.last - position - i);
      if (column <= -LANES || column >= extent) continue;
      const float* keys = task.relative_keys + LINE + column;
      Real scores = load<Real>(query.scores + i);
      for (i64 k = 0; k < task.relative_queries.size; k++) {
        scores = multiply_add(splat(query.relative[k]), load<Real>(keys + k * (extent + 2 * LINE)), scores);
      }
      store(query.scores + i, scores);
    }
  }

  INLINE void hide_masked_blocks(Query& query, i64 position, int begin, int end) const {
    const i64 size = task.block_tokens;
    const i64 stop = min(position + end, query.last + 1);
    for (i64 block = (position + begin) / size; block * size < stop; block++) {
      if (query.sees_block(block)) continue;
      const i64 last = min((block + 1) * size, stop) - position;
      for (i64 i = max<i64>(block * size - position, begin); i < last; i++) query.scores[i] = -INFINITE;
    }
  }

  // Caps, biases and masks a query's scores, from slot `begin` to `end` of the page at `position`.
  INLINE void adjust_scores(Query& query, i64 position, int begin, int end) const {
    if (const float cap = task.score_cap) {
      for (int i = begin; i < end; i += LANES) {
        store(query.scores + i, cap * activate(Activation::TANH, load<Real>(query.scores + i) / cap));
      }
    }
    if (task.relative_keys) add_relative_scores(query, position, begin, end);
    if (task.block_mask) hide_masked_blocks(query, position, begin, end);
    const auto slot_of = [&](i64 other) INLINED { return int(max<i64>(min<i64>(other - position, end), begin)); };
    for (int i = begin; i < slot_of(query.first); i++) query.scores[i] = -INFINITE;
    for (int i = slot_of(query.last + 1); i < end; i++) query.scores[i] = -INFINITE;
  }

  // Turns the scores into the weights of the page's rows, and gives the factor for each query's earlier
  // sums. Each stage is done for all the queries, so that none waits for its own last instruction.
  template <int N>
  static INLINE void weigh(Query* queries, const Page& page, int begin, int end, float* shrinks) {
    const u8* exponents = Page::VALUES_ARE_KEYS ? page.key_exponents : page.value_exponents;
    Real largest[N], totals[N] = {};
    UNROLL for (int n = 0; n < N; n++) largest[n] = splat(queries[n].largest);
    NO_UNROLL for (int i = begin; i < end; i += LANES) {
      UNROLL for (int n = 0; n < N; n++) largest[n] = max(load<Real>(queries[n].scores + i), largest[n]);
    }
    UNROLL for (int n = 0; n < N; n++) {
      largest[n] = splat(max_of_lanes(largest[n]));
      shrinks[n] = queries[n].largest - largest[n][0];
      queries[n].largest = largest[n][0];
    }
    NO_UNROLL for (int i = begin; i < end; i += LANES) {
      Real weights[N];
      UNROLL for (int n = 0; n < N; n++) weights[n] = load<Real>(queries[n].scores + i) - largest[n];
      exponentials(weights);
      UNROLL for (int n = 0; n < N; n++) {
        totals[n] += weights[n];
        weights[n] = scaled(weights[n], exponents, i);
      }
      UNROLL for (int n = 0; n < N; n++) store(queries[n].scores + i, weights[n]);
    }
    UNROLL for (int n = 0; n < N; n += LANES) store(shrinks + n, exponential(load<Real>(shrinks + n)));
    UNROLL for (int n = 0; n < N; n++) queries[n].total = multiply_add(queries[n].total, splat(shrinks[n]), totals[n]);
  }

  // In a long text, an indexer often leaves out all blocks of a page.
  INLINE bool sees_page(const Query& query, i64 position) const {
    const i64 last = min(position + PAGE_TOKENS - 1, query.last);
    for (i64 block = position / task.block_tokens; block * task.block_tokens <= last; block++) {
      if (query.sees_block(block)) return true;
    }
    return false;
  }

  template <int N>
  NO_INLINE void attend_to_page(Query* queries, const Source& source) const {
    // Fewer queries take more lines, to have enough independent sums.
    constexpr int MOST_LINES = LANES == 16 ? 4 : N == 1 ? 4 : N <= 3 ? 2 : 1;
    constexpr int KEY_LINES = MOST_LINES, VALUE_LINES = min(MOST_LINES, PADDED / LINE & -(PADDED / LINE));
    const i64 first_live = max(queries[0].first - source.position, 0ll);
    const i64 end = min<i64>(queries[N - 1].last + 1 - source.position, PAGE_TOKENS);
    bool is_seen = !task.block_mask;
    for (int n = 0; n < N && !is_seen; n++) is_seen = sees_page(queries[n], source.position);
    if (first_live >= end || !is_seen) return;
    const int begin = first_live / (KEY_LINES * LINE) * KEY_LINES * LINE;
    const Page& page = *source.page;
    for (int line = begin / LINE; line * LINE < end; line += KEY_LINES) {
      Real sums[N][KEY_LINES * VECTORS];
      clear(sums);
      const auto values = [&](int n) INLINED { return queries[n].values; };
      accumulate<N, KEY_LINES, LINE, Page::PADDED_KEY * LINE>(values, source.keys[line][0], Page::KEY,
                                                              sizeof page.keys, sums);
      UNROLL for (int n = 0; n < N; n++) {
        UNROLL for (int v = 0; v < KEY_LINES * VECTORS; v++) {
          const int slot = line * LINE + v * LANES;
          store(queries[n].scores + slot, scaled(sums[n][v], page.key_exponents, slot));
        }
      }
    }
    NO_UNROLL for (int n = 0; n < N; n++) adjust_scores(queries[n], source.position, begin, round_up(end, LANES));
    float shrinks[round_up(N, LANES)] = {};
    weigh<N>(queries, page, begin, round_up(end, LANES), shrinks);
    const i64 to_next_page = reinterpret_cast<i64>(source.next->keys) - reinterpret_cast<i64>(page.rows);
    for (int at = 0; at < PADDED; at += VALUE_LINES * LINE) {
      Real sums[N][VALUE_LINES * VECTORS];
      clear(sums);
      const auto weights = [&](int n) INLINED { return queries[n].scores + first_live; };
      accumulate<N, VALUE_LINES, Page::ROW, LINE>(weights, page.rows[first_live] + at, end - first_live,
                                                  to_next_page, sums);
      UNROLL for (int n = 0; n < N; n++) {
        UNROLL for (int v = 0; v < VALUE_LINES * VECTORS; v++) {
          float* to = queries[n].sums + at + v * LANES;
          store(to, multiply_add(load<Real>(to), splat(shrinks[n]), sums[n][v]));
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

  i64 first_position(i64 token) const {
    return task.layer.window ? max(task.batch.tokens[token].position + 1 - task.layer.window, 0ll) : 0;
  }

  i64 first_segment(i64 token) const { return first_position(token) / SEGMENT_TOKENS; }
  i64 end_segment(i64 token) const { return task.batch.tokens[token].position / SEGMENT_TOKENS + 1; }

  Softmax& waiting_softmax(i64 token, i64 head, i64 segment) const {
    return waiting[(token * task.queries.heads + head) * most_segments + segment - first_segment(token)];
  }

  // A head's sink has a score, and no value.
  void start_result(Softmax& result, i64 token, i64 head) const {
    result.clear();
    if (!task.sinks.data) return;
    result.largest = task.sinks.at(token)[head];
    result.total[0] = 1;
  }

  void write_result(const Softmax& result, i64 token, i64 head) const {
    float* to = task.out.at(token, head);
    const float inverse = 1 / sum_of_lanes(result.total);
    for (int i = 0; i < Page::VALUE; i++) to[i] = result.sums[i] * inverse;
  }

  void attend_to_segment(Query* queries, int count, const Token& sequence, i64 key_head, i64 segment) const {
    alignas(64) KeyLines transposed[Page::VALUES_ARE_KEYS ? PAGE_TOKENS / LINE : 1];
    const i64 last = queries[count - 1].last;
    const i64 start = max(segment * SEGMENT_TOKENS, queries[0].first / PAGE_TOKENS * PAGE_TOKENS);
    const i64 end = min((segment + 1) * SEGMENT_TOKENS, last + 1);
    for (int n = 0; n < count; n++) queries[n].clear();
    for (i64 position = start; position < end; position += PAGE_TOKENS) {
      const Page* page = &Page::of(task.layer, sequence, position, key_head);
      // After a head's last page, this thread most likely goes on to the next head's first.
      const bool is_last = position + PAGE_TOKENS > last;
      const i64 next_position = is_last ? queries[0].first : position + PAGE_TOKENS;
      const Page* next = &Page::of(task.layer, sequence, next_position, is_last ? key_head + 1 : key_head);
      for (const u8* line = next->key_exponents; line < reinterpret_cast<const u8*>(next->keys); line += 64) prefetch(line);
      if constexpr (Page::VALUES_ARE_KEYS) transpose_keys(*page, transposed);
      const Source source{Page::VALUES_ARE_KEYS ? transposed : page->keys, page, next, position};
      for (int n = 0; n < count;) {
        const int left = count - n;
        const int taken = left >= AT_ONCE ? AT_ONCE : min(left, 4);
        for_constants<AT_ONCE + 1>([&](auto size) INLINED {
          if constexpr (constexpr int N = decltype(size){}; N == AT_ONCE || (0 < N && N <= 4)) {
            if (taken == N) attend_to_page<N>(queries + n, source);
          }
        });
        n += taken;
      }
    }
  }

  // Queries of one sequence, in one span of their segments. A key head's queries are numbered by
  // token, and then by head.
  void attend(i64 key_head, i64 first, int count, i64 span) const {
    const auto token_of = [&](int n) { return (first + n) / group; };
    const auto head_of = [&](int n) { return key_head * group + (first + n) % group; };
    Query queries[MOST_QUERIES];
    Softmax results[MOST_QUERIES];
    for (int n = 0; n < count; n++) {
      queries[n].first = first_position(token_of(n));
      queries[n].last = task.batch.tokens[token_of(n)].position;
      const float* values = task.queries.at(token_of(n), head_of(n));
      for (int i = 0; i < Page::KEY; i++) queries[n].values[i] = values[i] * float(task.scale);
      queries[n].relative = task.relative_queries.at(token_of(n), head_of(n));
      queries[n].block_mask = task.block_mask + token_of(n) * task.mask_bytes;
      start_result(results[n], token_of(n), head_of(n));
    }
    const i64 start = first_segment(token_of(0));
    const i64 segments = end_segment(token_of(count - 1)) - start;
    for (i64 segment = start + segments * span / spans; segment < start + segments * (span + 1) / spans; segment++) {
      attend_to_segment(queries, count, task.batch.tokens[token_of(0)], key_head, segment);
      for (int n = 0; n < count; n++) {
        if (segment < queries[n].first / SEGMENT_TOKENS || segment > queries[n].last / SEGMENT_TOKENS) continue;
        if (spans == 1) {
          results[n].merge(queries[n]);
        } else {
          waiting_softmax(token_of(n), head_of(n), segment) = queries[n];
        }
      }
    }
    if (spans > 1) return;
    for (int n = 0; n < count; n++) write_result(results[n], token_of(n), head_of(n));
  }

  void merge_waiting(i64 token, i64 head) const {
    Softmax result;
    start_result(result, token, head);
    for (i64 segment = first_segment(token); segment < end_segment(token); segment++) {
      result.merge(waiting_softmax(token, head, segment));
    }
    write_result(result, token, head);
  }

  // Chooses `spans`, and gives the number of queries in a piece. Queries that stay together read
  // their keys once, so it is better to part them by position, where there are enough.
  i64 plan_items() {
    const Batch& batch = task.batch;
    const i64 threads = task.threads->count;
    i64 longest_run = 0;
    for (i64 first = 0, end; first < batch.size; first = end) {
      end = batch.end_of_sequence(first);
      longest_run = max(longest_run, end - first);
      most_segments = max(most_segments, end_segment(end - 1) - first_segment(first));
    }
    const i64 each = min<i64>(longest_run * group, MOST_QUERIES);
    const i64 items = task.layer.heads * ceil_div(batch.size * group, each);
    const i64 waiting_bytes = batch.size * task.queries.heads * most_segments * sizeof(Softmax);
    if (items % threads && waiting_bytes <= MOST_WAITING_BYTES) {
      spans = max(min(ceil_div(4 * threads, items), most_segments / 2), 1ll);
    }
    return ceil_div(each, ceil_div(threads, items * spans));
  }

 public:
  explicit Attention(const Attend& task) : task(task) {}

  // False if memory ran out.
  int run() {
    const i64 each = plan_items();
    const i64 queries = task.batch.size * group;
    const i64 pieces = ceil_div(queries, each);
    const i64 all_heads = task.batch.size * task.queries.heads;
    if (spans > 1 && !waiting.allocate(all_heads * most_segments)) return false;
    task.threads->for_each(task.layer.heads * pieces * spans, [&](i64 item) {
      const i64 piece = item / spans % pieces;
      const i64 end = min((piece + 1) * each, queries);
      for (i64 first = piece * each, stop; first < end; first = stop) {
        const Batch tokens{task.batch.tokens, ceil_div(end, group)};
        stop = min(tokens.end_of_sequence(first / group) * group, end);
        attend(item / spans / pieces, first, stop - first, item % spans);
      }
    });
    if (spans == 1) return true;
    task.threads->for_each_row(all_heads, most_segments * PADDED * 4, [&](i64 row) {
      merge_waiting(row / task.queries.heads, row % task.queries.heads);
    });
    return true;
  }
};
