// Two software pipelines (ring buffers) that load a tile row's next weights while a warp multiplies
// the current ones.

DEVICE u32 own_split() { return own_slice() * blockDim.y + threadIdx.y; }

// Double buffering in registers, with one or two tiles in each half. Waiting for a load means
// waiting for every load on its scoreboard, even the newest, and ptxas puts weights and activations
// on the same one. So the next half's loads are issued after the current half and its activations
// have arrived, but before those are multiplied.
template <class EngineType, class Activations, int RING>
struct RegisterRing {
  using Engine = EngineType;
  using Block = typename Engine::Block;
  static constexpr int HALF = (RING + 1) / 2, HALVES = RING / HALF;
  static_assert(HALF <= 2);

  static DEVICE void fetch(Block* half, typename Block::Reader& reader, int left) {
    UNROLL for (int i = 0; i < HALF; i++) {
      if (i * int(all_splits()) < left) half[i].read(reader);
      reader.advance(all_splits());
    }
  }

  // The loop's exit between two steps also stops the compiler from moving the loads later.
  static DEVICE void multiply(Engine& engine, const Product& product, const Matrix& matrix,
                              int tile_row, bool has_rows, u8* memory) {
    const int split = all_splits(), row_blocks = product.cols / Block::COLS;
    typename Block::Reader reader(matrix, tile_row, own_split(), row_blocks, threadIdx.x);
    Activations x(product, own_split() * Block::COLS, memory);
    Block ring[RING] = {};
    int left = has_rows ? row_blocks - own_split() : 0;

    fetch(ring, reader, left);
    x.prepare(product);
    NO_UNROLL while (left > 0) {
      UNROLL for (int i = 0; i < RING; i += HALF) {
        if (i > 0 && left <= 0) break;
        // Always zero, but the compiler cannot tell. This false dependency makes the next fetch
        // wait for every load that is ANDed in.
        u32 arrived = (blockDim.x - WARP) & reinterpret_cast<const u32&>(ring[i]);
        const bool has_second = HALF > 1 && left > split;
        const auto first = engine.hold(x, arrived);
        if (has_second) x.advance(split * Block::COLS);
        const auto second = HALF > 1 ? engine.hold(x, arrived) : first;
        x.advance(split * Block::COLS);
        left -= HALF * split;
        if (HALVES > 1) fetch(ring + (i + HALF) % RING, reader, left + arrived);
        engine.multiply(ring[i], first, 0);
        if (has_second) engine.multiply(ring[i + HALF - 1], second, 0);
        if (HALVES == 1) fetch(ring, reader, left);
      }
    }
  }
};

// A multistage cp.async pipeline in shared memory, one for each warp. A wait for cp.async can leave
// the newest copies pending, so the next steps stay in flight.
template <class EngineType, class Activations>
struct SharedRing {
  using Engine = EngineType;
  using Block = typename Engine::Block;
  static constexpr int TILES = STEP_COLS / Block::COLS;
  static constexpr int TILE_BYTES = Block::Reader::TILE_BYTES, STEP_BYTES = TILES * TILE_BYTES;
  // Small steps need an extra stage to keep as many bytes in flight. That would not help with
  // staged activations: they are fetched only one step ahead, and waiting for them also waits for
  // all earlier copies.
  static constexpr int STAGES = STEP_BYTES < 2048 && !Activations::IS_STAGED ? 4 : 3, AHEAD = STAGES - 1;
  // A copy's immediate offset reaches only 2 KB either way, so `source` points 2 KB into the step.
  static constexpr int MIDDLE = 2048;

  const u8* source;
  int own_cols, row_bytes_left;

  // Starts copying the step that is `ahead` steps after the one at `col`. Columns are counted from
  // the warp's first column.
  DEVICE void fetch(u32 stage, int col, int ahead) {
    const int skipped = ahead * STEP_COLS * all_splits();
    const int bytes = row_bytes_left - (col + skipped) / STEP_COLS * STEP_BYTES;
    UNROLL for (int at = 0; at < STEP_BYTES; at += 16 * WARP) {
      const bool is_in_step = at + 16 * WARP <= STEP_BYTES || threadIdx.x < (STEP_BYTES - at) / 16;
      const bool exists = TILES == 1 ? col < own_cols - skipped : at < bytes;
      copy_async<16>(stage + 16 * threadIdx.x + at, source + (at - MIDDLE), is_in_step && exists);
    }
    commit_copies();
    source += STEP_BYTES * all_splits();
  }

  DEVICE void multiply_step(Engine& engine, const Activations& x, u32 stage, int col) const {
    const auto multiply_tile = [&](int tile) {
      Block block;
      block.read(typename Block::Reader(stage + tile * TILE_BYTES));
      engine.multiply(block, x, tile * Block::COLS / 32);
    };
    if (col <= own_cols - STEP_COLS) {
      UNROLL for (int tile = 0; tile < TILES; tile++) multiply_tile(tile);
    } else if constexpr (TILES > 1) {
      NO_UNROLL for (int tile = 0; col + tile * Block::COLS < own_cols; tile++) multiply_tile(tile);
    }
  }

  // Warps with nothing left stay in the loop, since they may have activations to copy for others.
  static DEVICE void multiply(Engine& engine, const Product& product, const Matrix& matrix,
                              int tile_row, bool has_rows, u8* memory) {
    const int row_bytes = product.cols / Block::COLS * TILE_BYTES, stride = STEP_COLS * all_splits();
    const int start = own_split() * STEP_BYTES + 16 * threadIdx.x, first_col = own_split() * STEP_COLS;
    SharedRing ring{matrix.tiles + i64(tile_row) * row_bytes + start + MIDDLE,
                    has_rows ? product.cols - first_col : 0, has_rows ? row_bytes - start : 0};
    Activations x(product, first_col, memory + block_warps() * STAGES * STEP_BYTES);
    const u32 stages = shared_address(memory + own_warp() * STAGES * STEP_BYTES);
    const u32 last = stages + AHEAD * STEP_BYTES;
    u32 reading = stages, used = last;

    asm volatile("" : "+l"(ring.source));
    ring.fetch(stages, 0, 0);
    if constexpr (Activations::IS_STAGED) x.fetch(0, 0);
    UNROLL for (int ahead = 1; ahead < AHEAD; ahead++) ring.fetch(stages + ahead * STEP_BYTES, 0, ahead);
    x.prepare(product);
    NO_UNROLL for (int col = 0; col < product.cols; col += stride) {
      wait_for_all_copies_but<AHEAD - 1>();
      if constexpr (Activations::IS_STAGED) {
        __syncthreads();
        x.fetch(col, stride);
      } else {
        __syncwarp();
      }
      ring.fetch(used, col, AHEAD);
      if constexpr (Activations::HAS_SUMS) {
        if (col < x.own_cols) engine.sum_groups(x);
        __syncthreads();
      }
      ring.multiply_step(engine, x, reading, col);
      x.advance(stride);
      used = reading;
      reading = reading == last ? stages : reading + STEP_BYTES;
    }
  }
};
