// The GPU's readers. Each loads one thread's share of a tile from one layout. quant/decoder.h
// describes their methods.

// Mirrors MATRIX in arguments.py.
struct Matrix {
  const u8* tiles;
  const u8* side_plane;
  i64 expert_bytes;  // The stride between experts, in bytes of tiles and (below) in rows.
  int expert_rows;
  int side_stride;
  int rows;
  int first_output;
  int first_thread_block;
  int type;  // The index of its quantization type among those that the kernel was compiled for.
  int tensor;  // Its row of `Routes::moves`.
};

// The mma fragment layout of 16 rows: lanes 4g to 4g + 3 share rows g and g + 8.
struct QuadLanes {
  static constexpr int TILE_ROWS = 16, ROWS = 2, WORDS = 2;

  static DEVICE u32 own_lane() { return threadIdx.x; }
  static DEVICE int row(int lane, int index) { return lane / 4 + 8 * index; }

  // The first of the four columns in a lane's word of codes. A lane has RUN consecutive columns. An
  // mma takes one word from each of four lanes, and all 16 weights must share a scale. RUN = 4
  // guarantees that for groups of 16; RUN = 8 lets a lane load 16 bytes of activations at once.
  template <int RUN>
  static DEVICE int column(int lane, int word) {
    return RUN == 8 ? 8 * (lane % 4) + 4 * word : 4 * (lane % 4) + 16 * word;
  }
};

template <int BLOCK_BYTES>
struct RawReader : QuadLanes {
  static constexpr int ALIGNED = BLOCK_BYTES & -BLOCK_BYTES;
  const u8* blocks[ROWS];
  u32 lane;

  // Raw rows are not padded, so lanes past the end read the last row again.
  DEVICE RawReader(const Matrix& matrix, int tile_row, int block, int row_blocks, int lane)
      : lane(lane) {
    UNROLL for (int r = 0; r < ROWS; r++) {
      const i64 index = min(tile_row * TILE_ROWS + row(lane, r), matrix.rows - 1);
      blocks[r] = matrix.tiles + (index * row_blocks + block) * BLOCK_BYTES;
    }
  }

  DEVICE void advance(u32 count) {
    UNROLL for (int r = 0; r < ROWS; r++) blocks[r] += count * BLOCK_BYTES;
  }

  template <int BYTES, int N>
  DEVICE void header(int offset, u32 (&to)[ROWS][N]) const {
    UNROLL for (int r = 0; r < ROWS; r++) load_cached<BYTES, ALIGNED>(blocks[r] + offset, to[r]);
  }

  template <int RUN>
  DEVICE void strip(int offset, u32 (&to)[ROWS][WORDS]) const {
    UNROLL for (int r = 0; r < ROWS; r++) {
      UNROLL for (int word = 0; word < WORDS; word += RUN / 4) {
        load_cached<RUN, ALIGNED>(blocks[r] + offset + column<RUN>(lane, word), to[r] + word);
      }
    }
  }

  DEVICE void half_strip(int offset, u32 (&to)[ROWS][1]) const {
    header<4>(offset + column<4>(lane, 0), to);
  }

  static DEVICE float scale_in(const u32 (&d)[ROWS][1], int row) { return Float16::widen(d[row][0], 0); }
  static DEVICE u32 byte_in(const u32 (&bytes)[ROWS][1], int row) { return bytes[row][0]; }

  using Address = const u8*;

  DEVICE void prefetch_blocks(Address (&to)[ROWS]) const {
    UNROLL for (int r = 0; r < ROWS; r++) {
      to[r] = blocks[r];
      prefetch(blocks[r] + lane % 4 * ((BLOCK_BYTES - 1) / 3));
    }
  }

  static DEVICE u32 load_byte(Address block, u32 offset) { return __ldg(block + offset); }

  static DEVICE u32 load_half(Address block, u32 offset) {
    return __ldg(reinterpret_cast<const u16*>(block + offset));
  }

  static DEVICE u32 load_word(Address block, u32 offset) {
    return __byte_perm(load_half(block, offset), load_half(block, offset + 2), 0x5410);
  }

  template <const auto& VALUES>
  static DEVICE u32 load_entry(Address block, u32 offset, u32 pair, int byte) {
    return table_word(VALUES, byte_of(load_half(block, offset + 2 * pair), byte));
  }
};

template <int BLOCK_BYTES, int TILE_ROWS>
struct TileCursor {
  const u8* tile;
  u32 lane;

  DEVICE TileCursor(const Matrix& matrix, int tile_row, int block, int row_blocks, int lane)
      : tile(matrix.tiles + (i64(tile_row) * row_blocks + block) * (TILE_ROWS * BLOCK_BYTES)),
        lane(lane) {}

  template <int WORDS>
  static DEVICE void load(const u8* from, u32* to) { load_weights<WORDS>(from, to); }

  DEVICE void advance(u32 count) { tile += count * (TILE_ROWS * BLOCK_BYTES); }
  DEVICE const u8* span(int offset) const { return tile + TILE_ROWS * offset; }
};

// A tile that has been copied, unchanged, to shared memory.
template <int BLOCK_BYTES>
struct SharedTile {
  static constexpr int TILE_BYTES = 16 * BLOCK_BYTES;
  u32 tile, lane;

  DEVICE SharedTile(u32 tile) : tile(tile), lane(threadIdx.x) {}

  template <int WORDS>
  static DEVICE void load(u32 from, u32* to) { load_shared<WORDS>(from, to); }

  DEVICE u32 span(int offset) const { return tile + 16 * offset; }
};

template <class Tile>
struct Mma16Spans : QuadLanes, Tile {
  using Tile::Tile;

  template <int BYTES, int N>
  DEVICE void header(int offset, u32 (&to)[ROWS][N]) const {
    if constexpr (BYTES == 16) {
      UNROLL for (int r = 0; r < ROWS; r++) {
        Tile::template load<4>(this->span(offset + 8 * r) + 16 * (this->lane / 4), to[r]);
      }
    } else if constexpr (BYTES == 1) {
      Tile::template load<1>(this->span(offset) + 4 * (this->lane / 8), &to[0][0]);
    } else {
      // The small headers of a lane's two rows lie side by side.
      Tile::template load<BYTES / 2>(this->span(offset) + 2 * BYTES * (this->lane / 4), &to[0][0]);
    }
  }

  // The two rows' scales are separated here, on use. Doing so in `header` would stall the warp
  // until the load arrived.
  static DEVICE float scale_in(const u32 (&d)[ROWS][1], int row) { return Float16::widen(d[0][0], row); }

  static DEVICE u32 byte_in(const u32 (&bytes)[ROWS][1], int row) {
    return __byte_perm(bytes[0][0], 0, 0x4440 + row + threadIdx.x / 4 % 2 * 2);
  }

  template <int RUN>
  DEVICE void strip(int offset, u32 (&to)[ROWS][WORDS]) const {
    Tile::template load<4>(this->span(offset) + 16 * this->lane, &to[0][0]);
  }

  DEVICE void half_strip(int offset, u32 (&to)[ROWS][1]) const {
    Tile::template load<2>(this->span(offset) + 8 * this->lane, &to[0][0]);
  }
};

template <int BLOCK_BYTES>
using Mma16Reader = Mma16Spans<TileCursor<BLOCK_BYTES, 16>>;

template <int BLOCK_BYTES>
using SharedReader = Mma16Spans<SharedTile<BLOCK_BYTES>>;

// Reads the row32 layout, in which each lane has one row.
template <int BLOCK_BYTES>
struct Row32Reader : TileCursor<BLOCK_BYTES, 32> {
  static constexpr int TILE_ROWS = 32, ROWS = 1, WORDS = 8;
  using TileCursor<BLOCK_BYTES, 32>::TileCursor;

  static DEVICE int row(int lane, int) { return lane; }
  static DEVICE float scale_in(const u32 (&d)[ROWS][1], int) { return Float16::widen(d[0][0], 0); }

  template <int RUN>
  static DEVICE int column(int, int word) { return 4 * word; }

  template <int BYTES, int N>
  DEVICE void header(int offset, u32 (&to)[ROWS][N]) const {
    const u8* from = this->span(offset) + BYTES * this->lane;
    if constexpr (BYTES == 2) {
      load_cached<2>(from, to[0]);
    } else {
      load_weights<N>(from, to[0]);
    }
  }

  template <int RUN>
  DEVICE void strip(int offset, u32 (&to)[ROWS][WORDS]) const {
    load_weights<4>(this->span(offset) + 16 * this->lane, to[0]);
    load_weights<4>(this->span(offset + 16) + 16 * this->lane, to[0] + 4);
  }
};

// Reads row32-wide: row32, plus a side plane of (scale, min) byte pairs that is indexed [group of
// 32 columns][row].
template <int BLOCK_BYTES>
struct WideReader : Row32Reader<BLOCK_BYTES> {
  static constexpr int GROUPS = 8;
  const u8* pairs;
  i64 stride;

  DEVICE WideReader(const Matrix& matrix, int tile_row, int block, int row_blocks, int lane)
      : Row32Reader<BLOCK_BYTES>(matrix, tile_row, block, row_blocks, lane),
        stride(2 * i64(matrix.side_stride)) {
    pairs = matrix.side_plane + block * GROUPS * stride + 2 * (i64(tile_row) * 32 + lane);
  }

  DEVICE void advance(u32 count) {
    Row32Reader<BLOCK_BYTES>::advance(count);
    pairs += count * GROUPS * stride;
  }

  DEVICE void side(u32 (&to)[GROUPS]) const {
    UNROLL for (int group = 0; group < GROUPS; group++) {
      load_cached<2>(pairs + group * stride, to + group);
    }
  }
};
