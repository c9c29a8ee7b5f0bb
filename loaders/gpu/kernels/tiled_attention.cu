// Attention for a prompt, on tensor cores. A thread block takes 64 rows of queries for one KV head. A
// row is a token and one of the heads that share that KV head. The block walks the keys and values
// that its rows see in tiles of TILE positions, with an online softmax in fp32.
//
// Each warp has 16 rows. Values too wide for a warp's registers are divided among SLICES warps, which
// each compute the same scores. The grid's x is the block of rows, and y the KV head.
// tiled_attention_kernel, in catalog.py, must match the shared memory used here.
template <class Number, int KEY_SIZE, int VALUE_SIZE, int TILE, int SLICES, bool BIASED>
class TiledAttention {
  static constexpr int ROWS = 64, ROW_WARPS = ROWS / 16, THREADS = ROW_WARPS * SLICES * WARP;
  static constexpr int SLICE_SIZE = VALUE_SIZE / SLICES;
  // In words of two numbers. The padding spreads a fragment's rows over all banks.
  static constexpr int KEY_STRIDE = KEY_SIZE / 2 + 4, VALUE_STRIDE = VALUE_SIZE / 2 + 4;
  static_assert(PAGE_TOKENS % TILE == 0 && KEY_SIZE % 16 == 0 && SLICE_SIZE % 16 == 0);

  const Attend& task;
  u32* const queries;
  // It holds a tile's keys, and then its values.
  u32* const tile = queries + ROWS * KEY_STRIDE;
  // The last rows see the most positions, so they start first.
  const int first_row = (gridDim.x - 1 - blockIdx.x) * ROWS;
  // As `mma` lays out its fragments, a quad of lanes has the rows `quad` and `quad + 8` of its warp.
  const int quad = threadIdx.x % WARP / 4, in_quad = threadIdx.x % 4;
  const int own_row = threadIdx.x / WARP % ROW_WARPS * 16 + quad;
  const int first_col = threadIdx.x / WARP / ROW_WARPS * SLICE_SIZE;
  float sums[SLICE_SIZE / 8][4], largest[2], total[2];
  // Of this lane's two rows. A row outside the present run has -1, and sees nothing.
  int positions[2];

  DEVICE int token_of(int row) const { return u32(first_row + row) / u32(task.group); }
  DEVICE int head_of(int row) const { return blockIdx.y * task.group + u32(first_row + row) % u32(task.group); }

  DEVICE void load_queries() {
    NO_UNROLL for (int row = threadIdx.x / WARP; row < ROWS; row += THREADS / WARP) {
      const Vector query = task.queries.at(token_of(row), head_of(row));
      const int size = token_of(row) < task.batch.size ? query.size : 0;
      NO_UNROLL for (int col = threadIdx.x % WARP * 2; col < KEY_SIZE; col += 2 * WARP) {
        queries[row * KEY_STRIDE + col / 2] = Number::narrow(col < size ? query[col] : 0, col + 1 < size ? query[col + 1] : 0);
      }
    }
  }

  // Positions outside [begin, end) of the tile get zeros, since a page may hold anything there.
  template <int SIZE>
  DEVICE void load_tile(const u8* entries, int begin, int end) {
    constexpr int CHUNKS = SIZE / 8, ROUNDS = (TILE * CHUNKS - 1) / THREADS + 1;
    u32 words[ROUNDS][4] = {};
    UNROLL for (int i = 0; i < ROUNDS; i++) {
      const int item = i * THREADS + threadIdx.x, index = item / CHUNKS;
      if (index >= begin && index < min(end, TILE)) {
        load_cached<16>(entries + index * task.cache.entry_bytes + item % CHUNKS * 16, words[i]);
      }
    }
    __syncthreads();
    UNROLL for (int i = 0; i < ROUNDS; i++) {
      const int item = i * THREADS + threadIdx.x;
      uint4* to = reinterpret_cast<uint4*>(tile + item / CHUNKS * (SIZE / 2 + 4)) + item % CHUNKS;
      if (item < TILE * CHUNKS) *to = {words[i][0], words[i][1], words[i][2], words[i][3]};
    }
    __syncthreads();
  }

  DEVICE void multiply_keys(float (&dots)[TILE / 8][4]) const {
    const u32* query = queries + own_row * KEY_STRIDE + in_quad;
    const u32* key = tile + quad * KEY_STRIDE + in_quad;
    _Pragma("unroll 2") for (int word = 0; word < KEY_SIZE / 2; word += 8) {
      const u32 a[4] = {query[word], query[8 * KEY_STRIDE + word], query[word + 4], query[8 * KEY_STRIDE + word + 4]};
      UNROLL for (int n = 0; n < TILE / 8; n++) {
        const u32 b[2] = {key[8 * n * KEY_STRIDE + word], key[8 * n * KEY_STRIDE + word + 4]};
        Number::mma(dots[n], a, b);
      }
    }
  }

  // Turns the scores of one of the lane's rows into weights, and shrinks its earlier sums.
  DEVICE void weigh(int half, int tile_start, float (&dots)[TILE / 8][4], u32 (&weights)[TILE / 16][4]) {
    const int lane_start = tile_start + 2 * in_quad;
    const int first = task.cache.first_seen(positions[half]) - lane_start, last = positions[half] - lane_start;
    float most = largest[half];
    UNROLL for (int i = 0; i < TILE / 4; i++) {
      const int index = i / 2 * 8 + i % 2;
      float& dot = dots[i / 2][2 * half + i % 2];
      if (index < first || index > last) {
        dot = -__int_as_float(0x7f800000);
      } else if (BIASED) {
        dot += task.bias(token_of(own_row + 8 * half), head_of(own_row + 8 * half), lane_start + index, last - index);
      }
      most = fmaxf(most, dot);
    }
    UNROLL for (int distance = 1; distance < 4; distance *= 2) {
      most = fmaxf(most, __shfl_xor_sync(WHOLE_WARP, most, distance));
    }
    const float shrink = __expf(largest[half] - most);
    largest[half] = most;
    total[half] *= shrink;
    UNROLL for (int i = 0; i < SLICE_SIZE / 4; i++) sums[i / 2][2 * half + i % 2] *= shrink;
    UNROLL for (int n = 0; n < TILE / 8; n++) {
      const float even = __expf(dots[n][2 * half] - most), odd = __expf(dots[n][2 * half + 1] - most);
      total[half] += even + odd;
      weights[n / 2][n % 2 * 2 + half] = Number::narrow(even, odd);
    }
  }

  // `mma` wants two positions in a word, and the tile has two columns in one. So of each 16 columns,
  // the even ones go in one `mma` and the odd ones in the next.
  DEVICE void add_values(const u32 (&weights)[TILE / 16][4]) {
    UNROLL for (int k = 0; k < TILE / 16; k++) {
      UNROLL for (int n = 0; n < SLICE_SIZE / 16; n++) {
        const u32* value = tile + (16 * k + 2 * in_quad) * VALUE_STRIDE + first_col / 2 + 8 * n + quad;
        u32 even[2], odd[2];
        UNROLL for (int i = 0; i < 2; i++) {
          const u32 first = value[8 * i * VALUE_STRIDE], second = value[(8 * i + 1) * VALUE_STRIDE];
          even[i] = __byte_perm(first, second, 0x5410);
          odd[i] = __byte_perm(first, second, 0x7632);
        }
        Number::mma(sums[2 * n], weights[k], even);
        Number::mma(sums[2 * n + 1], weights[k], odd);
      }
    }
  }

  DEVICE void store(int half) {
    UNROLL for (int distance = 1; distance < 4; distance *= 2) {
      total[half] += __shfl_xor_sync(WHOLE_WARP, total[half], distance);
    }
    if (positions[half] < 0) return;
    const int row = own_row + 8 * half;
    const float factor = __fdividef(1, task.divisor(token_of(row), head_of(row), largest[half], total[half]));
    const Vector out = task.out.at(token_of(row), head_of(row));
    UNROLL for (int i = 0; i < SLICE_SIZE / 4; i++) {
      const int col = first_col + i / 4 * 16 + 4 * in_quad + i % 4;
      if (col < out.size) out.set(col, sums[i / 4 * 2 + i % 2][2 * half + i % 4 / 2] * factor);
    }
  }

  // For the rows of these tokens, which are of one sequence.
  DEVICE void attend(int first_token, int end_token) {
    const Token token = task.batch.tokens[first_token];
    UNROLL for (int half = 0; half < 2; half++) {
      const int own = token_of(own_row + 8 * half);
      positions[half] = own >= first_token && own < end_token ? int(token.position) + own - first_token : -1;
      largest[half] = LOWEST_SCORE;
      total[half] = 0;
    }
    UNROLL for (int i = 0; i < SLICE_SIZE / 2; i++) sums[i / 4][i % 4] = 0;
    const int begin = task.cache.first_seen(token.position), end = token.position + end_token - first_token;
    NO_UNROLL for (int start = begin / TILE * TILE; start < end; start += TILE) {
      const u8* entries = task.cache.entry(token, blockIdx.y, start);
      float dots[TILE / 8][4] = {};
      u32 weights[TILE / 16][4];
      load_tile<KEY_SIZE>(entries, begin - start, end - start);
      multiply_keys(dots);
      task.score(dots);
      UNROLL for (int half = 0; half < 2; half++) weigh(half, start, dots, weights);
      load_tile<VALUE_SIZE>(entries + task.cache.value_offset, begin - start, end - start);
      add_values(weights);
    }
    UNROLL for (int half = 0; half < 2; half++) store(half);
  }

  DEVICE TiledAttention(const Attend& task, u32* memory) : task(task), queries(memory) {}

 public:
  static DEVICE void run(const Attend& task) {
    extern __shared__ __align__(16) u32 memory[];
    TiledAttention block(task, memory);
    block.load_queries();
    const int end = min(block.token_of(ROWS - 1) + 1, task.batch.size);
    NO_UNROLL for (int token = block.token_of(0); token < end;) {
      const int end_of_run = min(task.batch.end_of_run(token), end);
      block.attend(token, end_of_run);
      token = end_of_run;
    }
  }
};
