// Attention for one token at a time, as in Flash-Decoding, without tensor cores. The positions that it
// sees are split among thread blocks. Each takes some positions of one KV head, for up to QUERIES of its
// query heads, a tile at a time with an online softmax.
//
// The grid's x is the split of the positions, y the token, and z the KV head with its group of queries.
template <class Number, int KEY_SIZE, int VALUE_SIZE, int QUERIES, bool BIASED>
class SplitAttention {
  static constexpr int WARPS = 4, THREADS = WARPS * WARP, TILE = 64;
  // A chunk is 8 numbers, which a thread loads at once.
  static constexpr int KEY_CHUNKS = KEY_SIZE / 8, VALUE_CHUNKS = VALUE_SIZE / 8;
  static constexpr int VALUE_TEAMS = THREADS / VALUE_CHUNKS, QUERIES_OF_WARP = (QUERIES - 1) / WARPS + 1;

  struct Shared {
    // The two halves of each chunk are apart, so that a warp reads them without bank conflicts.
    float4 queries[QUERIES][2][KEY_CHUNKS];
    // For each query: its scores in this tile, and the factor for the sums of earlier tiles.
    struct {
      float scores[TILE], shrink;
    } tile[QUERIES];
    float sums[VALUE_TEAMS][VALUE_SIZE], largest, total;
  };

  // The cache's entries for a tile's positions, which lie in at most two pages.
  struct Entries {
    const u8 *first_page, *second_page;
    int in_first_page, entry_bytes;

    DEVICE const u8* operator[](int index) const {
      return (index < in_first_page ? first_page : second_page) + index * entry_bytes;
    }
  };

  const Attend& task;
  Shared& shared;
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const u32 groups = (task.group - 1) / QUERIES + 1;
  const int kv_head = blockIdx.z / groups, first_in_group = blockIdx.z % groups * QUERIES;
  const int first_head = kv_head * task.group + first_in_group;
  const int heads = min(task.group - first_in_group, QUERIES);
  float sums[QUERIES][8] = {}, largest[QUERIES_OF_WARP], total[QUERIES_OF_WARP] = {};

  static DEVICE void load_chunk(const u8* row, int chunk, bool is_wanted, float (&to)[8]) {
    u32 words[2 * Number::BYTES] = {};
    UNROLL for (int i = 0; i < Number::BYTES / 2; i++) {
      if (is_wanted) load_cached<16>(row + 8 * Number::BYTES * chunk + 16 * i, words + 4 * i);
    }
    UNROLL for (int i = 0; i < 8; i++) {
      if constexpr (Number::BYTES == 4) {
        to[i] = __uint_as_float(words[i]);
      } else {
        to[i] = Number::widen(words[i / 2], i % 2);
      }
    }
  }

  DEVICE Entries entries_from(const Token& token, int first, int count) const {
    const int entry_bytes = task.cache.entry_bytes;
    const u8* last = task.cache.entry(token, kv_head, first + count - 1);
    return {task.cache.entry(token, kv_head, first), last - (count - 1) * entry_bytes, PAGE_TOKENS - first % PAGE_TOKENS, entry_bytes};
  }

  DEVICE void load_queries() {
    NO_UNROLL for (int item = threadIdx.x; item < QUERIES * KEY_CHUNKS; item += THREADS) {
      const int query = item / KEY_CHUNKS, chunk = item % KEY_CHUNKS;
      const Vector from = task.queries.at(blockIdx.y, first_head + query);
      float x[8];
      UNROLL for (int i = 0; i < 8; i++) x[i] = query < heads && 8 * chunk + i < from.size ? from[8 * chunk + i] : 0;
      shared.queries[query][0][chunk] = {x[0], x[1], x[2], x[3]};
      shared.queries[query][1][chunk] = {x[4], x[5], x[6], x[7]};
    }
  }

  // Eight lanes share a position, and take four positions for each read of the queries.
  DEVICE void score(const Entries& entries, int count) {
    constexpr int SHARERS = 8, POSITIONS = TILE * SHARERS / THREADS;
    const auto index_of = [&](int p) { return p * (TILE / POSITIONS) + int(threadIdx.x) / SHARERS; };
    float dots[POSITIONS][QUERIES] = {};
    NO_UNROLL for (int chunk = lane % SHARERS; chunk < KEY_CHUNKS; chunk += SHARERS) {
      float key[POSITIONS][8];
      UNROLL for (int p = 0; p < POSITIONS; p++) {
        load_chunk(entries[index_of(p)], chunk, index_of(p) < count, key[p]);
      }
      UNROLL for (int q = 0; q < QUERIES; q++) {
        const float4 low = shared.queries[q][0][chunk], high = shared.queries[q][1][chunk];
        const float query[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        UNROLL for (int p = 0; p < POSITIONS; p++) {
          UNROLL for (int i = 0; i < 8; i++) dots[p][q] = fmaf(query[i], key[p][i], dots[p][q]);
        }
      }
    }
    UNROLL for (int p = 0; p < POSITIONS; p++) {
      UNROLL for (int q = 0; q < QUERIES; q++) {
        UNROLL for (int distance = SHARERS / 2; distance; distance /= 2) {
          dots[p][q] += __shfl_xor_sync(WHOLE_WARP, dots[p][q], distance);
        }
        if (lane % SHARERS == 0) shared.tile[q].scores[index_of(p)] = dots[p][q];
      }
    }
  }

  // Turns a tile's scores into weights. Each query belongs to one warp.
  DEVICE void weigh(int first, int count, int own_position) {
    UNROLL for (int own = 0; own < QUERIES_OF_WARP; own++) {
      const int q = own * WARPS + warp;
      if (q >= QUERIES) break;
      float dots[1][TILE / WARP], most = largest[own];
      auto& scores = dots[0];
      UNROLL for (int i = 0; i < TILE / WARP; i++) scores[i] = shared.tile[q].scores[i * WARP + lane];
      task.score(dots);
      UNROLL for (int i = 0; i < TILE / WARP; i++) {
        const int position = first + i * WARP + lane;
        if (BIASED && q < heads && position < first + count) {
          scores[i] += task.bias(blockIdx.y, first_head + q, position, own_position - position);
        }
        if (i * WARP + lane < count) most = fmaxf(most, scores[i]);
      }
      UNROLL for (int distance = WARP / 2; distance; distance /= 2) {
        most = fmaxf(most, __shfl_xor_sync(WHOLE_WARP, most, distance));
      }
      const float shrink = __expf(largest[own] - most);
      largest[own] = most, total[own] *= shrink;
      if (lane == 0) shared.tile[q].shrink = shrink;
      UNROLL for (int i = 0; i < TILE / WARP; i++) {
        const float weight = i * WARP + lane < count ? __expf(scores[i] - most) : 0;
        shared.tile[q].scores[i * WARP + lane] = weight, total[own] += weight;
      }
    }
  }

  // A team of threads covers one position's value, a chunk each.
  DEVICE void add_values(const Entries& entries, int count) {
    constexpr int POSITIONS = 4;
    const int team = threadIdx.x / VALUE_CHUNKS, chunk = threadIdx.x % VALUE_CHUNKS;
    UNROLL for (int q = 0; q < QUERIES; q++) {
      UNROLL for (int i = 0; i < 8; i++) sums[q][i] *= shared.tile[q].shrink;
    }
    NO_UNROLL for (int first = team < VALUE_TEAMS ? team : count; first < count; first += POSITIONS * VALUE_TEAMS) {
      float value[POSITIONS][8];
      UNROLL for (int p = 0; p < POSITIONS; p++) {
        const int index = first + p * VALUE_TEAMS;
        load_chunk(entries[index] + task.cache.value_offset, chunk, index < count, value[p]);
      }
      UNROLL for (int p = 0; p < POSITIONS; p++) {
        UNROLL for (int q = 0; q < QUERIES; q++) {
          const float weight = shared.tile[q].scores[min(first + p * VALUE_TEAMS, TILE - 1)];
          UNROLL for (int i = 0; i < 8; i++) sums[q][i] = fmaf(weight, value[p][i], sums[q][i]);
        }
      }
    }
  }

  // With a single split there is nothing to merge, so it writes the result itself.
  DEVICE void store() {
    const int team = threadIdx.x / VALUE_CHUNKS, chunk = threadIdx.x % VALUE_CHUNKS, size = task.out.size;
    UNROLL for (int q = 0; q < QUERIES; q++) {
      if (q >= heads) break;
      if (team < VALUE_TEAMS) {
        UNROLL for (int i = 0; i < 8; i++) shared.sums[team][8 * chunk + i] = sums[q][i];
      }
      const float weights = sum_in_warp(total[q / WARPS]);
      if (threadIdx.x == q % WARPS * WARP) shared.largest = largest[q / WARPS], shared.total = weights;
      __syncthreads();
      const int head = first_head + q;
      float* partial = task.partial_of(blockIdx.y, head, blockIdx.x);
      NO_UNROLL for (int i = threadIdx.x; i < size; i += THREADS) {
        float sum = 0;
        NO_UNROLL for (int other = 0; other < VALUE_TEAMS; other++) sum += shared.sums[other][i];
        if (task.splits > 1) {
          partial[i] = sum;
        } else {
          task.out.at(blockIdx.y, head).set(i, __fdividef(sum, task.divisor(blockIdx.y, head, shared.largest, shared.total)));
        }
      }
      if (task.splits > 1 && threadIdx.x == 0) partial[size] = shared.largest, partial[size + 1] = shared.total;
      __syncthreads();
    }
  }

  DEVICE SplitAttention(const Attend& task, Shared& shared) : task(task), shared(shared) {
    UNROLL for (float& score : largest) score = LOWEST_SCORE;
  }

 public:
  static DEVICE void run(const Attend& task) {
    __shared__ Shared shared;
    SplitAttention part(task, shared);
    const Token token = task.batch.tokens[blockIdx.y];
    const int begin = task.cache.first_seen(token.position);
    const u32 live = token.position + 1 - begin;
    const u32 each = (live - 1) / gridDim.x + 1, stop = min((blockIdx.x + 1) * each, live);
    part.load_queries();
    __syncthreads();
    NO_UNROLL for (u32 done = blockIdx.x * each; done < stop; done += TILE) {
      const int count = min(stop - done, u32(TILE));
      const Entries entries = part.entries_from(token, begin + done, count);
      part.score(entries, count);
      __syncthreads();
      part.weigh(begin + done, count, token.position);
      __syncthreads();
      part.add_values(entries, count);
      __syncthreads();
    }
    part.store();
  }
};
