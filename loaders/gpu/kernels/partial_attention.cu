// One thread block's share of attention: some positions of one KV head, for up to QUERIES of its
// query heads. It goes through them a tile at a time, with an online softmax.
//
// The grid's x is the split of the positions, y the group of queries, and z the KV head.
template <class Number, int KEY_SIZE, int VALUE_SIZE, int QUERIES>
class PartialAttention {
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
    float sums[VALUE_TEAMS][VALUE_SIZE];
  };

  const Attention& task;
  Shared& shared;
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const int first_head = blockIdx.z * task.group + blockIdx.y * QUERIES;
  const int heads = min(task.group - int(blockIdx.y) * QUERIES, QUERIES);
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

  DEVICE i64 wrapped(int slot) const { return slot < task.slots ? slot : slot - task.slots; }

  DEVICE void load_queries() {
    NO_UNROLL for (int item = threadIdx.x; item < QUERIES * KEY_CHUNKS; item += THREADS) {
      const int query = item / KEY_CHUNKS, chunk = item % KEY_CHUNKS;
      float x[8];
      load_chunk(task.queries + (first_head + query) * task.query_stride, chunk, query < heads, x);
      shared.queries[query][0][chunk] = {x[0], x[1], x[2], x[3]};
      shared.queries[query][1][chunk] = {x[4], x[5], x[6], x[7]};
    }
  }

  // Eight lanes share a position, and take four positions for each read of the queries.
  DEVICE void score(int first_slot, int count) {
    constexpr int SHARERS = 8, POSITIONS = TILE * SHARERS / THREADS;
    const u8* keys = task.keys + blockIdx.z * task.key_head_stride;
    const auto index_of = [&](int p) { return p * (TILE / POSITIONS) + int(threadIdx.x) / SHARERS; };
    float dots[POSITIONS][QUERIES] = {};
    NO_UNROLL for (int chunk = lane % SHARERS; chunk < KEY_CHUNKS; chunk += SHARERS) {
      float key[POSITIONS][8];
      UNROLL for (int p = 0; p < POSITIONS; p++) {
        load_chunk(keys + wrapped(first_slot + index_of(p)) * task.key_stride, chunk, index_of(p) < count, key[p]);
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
        if (lane % SHARERS == 0) shared.tile[q].scores[index_of(p)] = dots[p][q] * task.scale;
      }
    }
  }

  // Turns a tile's scores into weights. Each query belongs to one warp.
  DEVICE void weigh(int count) {
    UNROLL for (int own = 0; own < QUERIES_OF_WARP; own++) {
      const int q = own * WARPS + warp;
      if (q >= QUERIES) break;
      float scores[TILE / WARP], most = largest[own];
      UNROLL for (int i = 0; i < TILE / WARP; i++) {
        scores[i] = shared.tile[q].scores[i * WARP + lane];
        if (task.cap) scores[i] = task.cap * tanhf(__fdividef(scores[i], task.cap));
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
  DEVICE void add_values(int first_slot, int count) {
    constexpr int POSITIONS = 4;
    const int team = threadIdx.x / VALUE_CHUNKS, chunk = threadIdx.x % VALUE_CHUNKS;
    const u8* values = task.values + blockIdx.z * task.value_head_stride;
    UNROLL for (int q = 0; q < QUERIES; q++) {
      UNROLL for (int i = 0; i < 8; i++) sums[q][i] *= shared.tile[q].shrink;
    }
    NO_UNROLL for (int first = team < VALUE_TEAMS ? team : count; first < count; first += POSITIONS * VALUE_TEAMS) {
      float value[POSITIONS][8];
      UNROLL for (int p = 0; p < POSITIONS; p++) {
        const int index = first + p * VALUE_TEAMS;
        load_chunk(values + wrapped(first_slot + index) * task.value_stride, chunk, index < count, value[p]);
      }
      UNROLL for (int p = 0; p < POSITIONS; p++) {
        UNROLL for (int q = 0; q < QUERIES; q++) {
          const float weight = shared.tile[q].scores[min(first + p * VALUE_TEAMS, TILE - 1)];
          UNROLL for (int i = 0; i < 8; i++) sums[q][i] = fmaf(weight, value[p][i], sums[q][i]);
        }
      }
    }
  }

  DEVICE void store() {
    const int team = threadIdx.x / VALUE_CHUNKS, chunk = threadIdx.x % VALUE_CHUNKS;
    UNROLL for (int q = 0; q < QUERIES; q++) {
      if (q >= heads) break;
      float* to = task.partial + (i64(first_head + q) * gridDim.x + blockIdx.x) * (VALUE_SIZE + 2);
      if (team < VALUE_TEAMS) {
        UNROLL for (int i = 0; i < 8; i++) shared.sums[team][8 * chunk + i] = sums[q][i];
      }
      __syncthreads();
      NO_UNROLL for (int i = threadIdx.x; i < VALUE_SIZE; i += THREADS) {
        float sum = 0;
        NO_UNROLL for (int other = 0; other < VALUE_TEAMS; other++) sum += shared.sums[other][i];
        to[i] = sum;
      }
      const float weights = sum_in_warp(total[q / WARPS]);
      if (threadIdx.x == q % WARPS * WARP) to[VALUE_SIZE] = largest[q / WARPS], to[VALUE_SIZE + 1] = weights;
      __syncthreads();
    }
  }

  DEVICE PartialAttention(const Attention& task, Shared& shared) : task(task), shared(shared) {
    UNROLL for (float& one : largest) one = LOWEST_SCORE;
  }

 public:
  static DEVICE void run(const Attention& task) {
    __shared__ Shared shared;
    PartialAttention part(task, shared);
    const u32 end = *task.position + 1, live = min(end, u32(task.window));
    const u32 each = (live - 1) / gridDim.x + 1, stop = min((blockIdx.x + 1) * each, live);
    part.load_queries();
    __syncthreads();
    NO_UNROLL for (u32 done = blockIdx.x * each; done < stop; done += TILE) {
      const int first_slot = (end - live + done) % u32(task.slots), count = min(stop - done, u32(TILE));
      part.score(first_slot, count);
      __syncthreads();
      part.weigh(count);
      __syncthreads();
      part.add_values(first_slot, count);
      __syncthreads();
    }
    part.store();
  }
};
