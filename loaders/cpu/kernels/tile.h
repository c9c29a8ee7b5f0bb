// One block of a vector of rows, as the matmul methods see it: strips of 32 decoded columns.

#include "readers.h"

// Many tokens are multiplied by a panel of decoded weights. It has at least two vectors of rows, so
// that each activation that is loaded serves two multiplications.
constexpr int PANEL_VECTORS = max(PARTS, 2), PANEL_TILE_ROWS = PANEL_VECTORS / PARTS;

// Words of four codes in the order of their columns. Each group of columns has a scale, and an
// offset that is added to each of its weights.
template <int GROUP>
struct Strip {
  static constexpr int GROUPS = 32 / GROUP;
  Word words[8];
  Real scales[GROUPS], offsets[GROUPS];
};

// `Type` is a decoder, and `Layout` has the readers.
template <template <template <int> class> class Type, class Layout, int BYTES>
struct Tile {
  template <int LANE>
  using Block = Type<Layout::template Quarter<LANE>::template Reader>;

  static constexpr int COLS = Block<0>::COLS, GROUP = Block<0>::GROUP, GROUPS = COLS / GROUP, STRIPS = COLS / 32;
  static constexpr int ZERO = Block<0>::ZERO, BITS = Block<0>::BITS;
  static constexpr bool HAS_MIN = Block<0>::HAS_MIN, IS_PACKED = Layout::ROWS_SIDE_BY_SIDE > 1;
  static constexpr int BLOCK_STRIDE = Layout::ROWS_SIDE_BY_SIDE * BYTES;
  using Strip = ::Strip<GROUP>;
  const BlockPlace place;
  const typename Layout::template Source<BYTES> source;

  static INLINE BlockPlace place_of(const TileRows& matrix, i64 tile_row, i64 block, int part) {
    const i64 row_bytes = matrix.cols / COLS * BYTES, first_row = TILE_ROWS * tile_row;
    const int last_row = min<i64>(matrix.rows - first_row, TILE_ROWS) - 1;
    return {matrix.bytes + first_row * row_bytes + block * BLOCK_STRIDE, part, last_row, row_bytes};
  }

  INLINE Tile(const BlockPlace& place) : place(place), source(place) {}

  // Calls body(index, strip) for each strip. Each reads the whole block again. The compiler keeps
  // only the loads that it needs, so they come just before their use, and the block never has to
  // fit in registers.
  template <class Body>
  INLINE void for_strips(const Body& body) const {
    Block<0> scales;
    scales.read(source);
    for_constants<STRIPS>([&](auto index) INLINED {
      Strip strip;
      prefetch_share(index, STRIPS);
      for_constants<4>([&](auto lane) INLINED {
        Block<lane> block;
        block.read(source);
        constexpr int FIRST = Block<0>::RUN == 8 ? 2 * lane : lane, SECOND = FIRST + (Block<0>::RUN == 8 ? 1 : 4);
        strip.words[FIRST] = block.codes(0, index, 0), strip.words[SECOND] = block.codes(0, index, 1);
      });
      for_constants<Strip::GROUPS>([&](auto group) INLINED {
        strip.scales[group] = scales.scale(0, index * Strip::GROUPS + group);
        if constexpr (HAS_MIN) strip.offsets[group] = -scales.minimum(0, index * Strip::GROUPS + group);
      });
      body(index, strip);
    });
  }

  // Decodes one vector of a panel's strips.
  static NO_INLINE void decode(const BlockPlace& place, Strip (*__restrict panel)[PANEL_VECTORS], int vector) {
    Tile(place).for_strips([&](int index, const Strip& strip) INLINED {
      Strip& own = panel[index][vector];
      for_constants<8>([&](auto i) INLINED { own.words[i] = strip.words[i]; });
      for_constants<Strip::GROUPS>([&](auto group) INLINED {
        own.scales[group] = strip.scales[group];
        if constexpr (HAS_MIN) own.offsets[group] = strip.offsets[group];
      });
    });
  }

  // Decodes `cols` columns, from tile row `row` of `matrix` on. Past its end, the last is repeated.
  static INLINE void decode_panel(const TileRows& matrix, i64 row, i64 first_col, int cols,
      Strip (*panel)[PANEL_VECTORS]) {
    NO_UNROLL for (int vector = 0; vector < PANEL_VECTORS; vector++) {
      const i64 tile_row = matrix.first + min(row + vector / PARTS, matrix.count - 1);
      NO_UNROLL for (int col = 0; col < cols; col += COLS) {
        decode(place_of(matrix, tile_row, (first_col + col) / COLS, vector % PARTS), panel + col / 32, vector);
      }
    }
  }

  // Prefetches share `index` of `count`, of the bytes that will be read a little later. Spread over
  // the work like this, the requests keep memory busy without ever filling the CPU's queue.
  INLINE void prefetch_share(int index, int count) const {
    constexpr int AHEAD = 4096, TILE_BYTES = TILE_ROWS * BYTES;
    const int lines = ceil_div(TILE_BYTES, 64 * PARTS * count), first = (place.part * count + index) * lines;
    if constexpr (IS_PACKED) {
      UNROLL for (int i = 0; i < lines; i++) prefetch(place.first + AHEAD + 64 * (first + i));
    } else if (index == 0) {
      UNROLL for (int row = 0; row < LANES; row++) {
        const u8* next = place.first + (TILE_ROWS + LANES * place.part + row) * place.row_bytes;
        UNROLL for (int at = 0; at < BYTES; at += 64) prefetch(next + at);
      }
    }
  }
};

// Puts 16 sums that are in the vectors' order into the order of their rows, and scales them.
INLINE void sort_sums(float* sums, float factor) {
  float sorted[TILE_ROWS];
  for (int pair = 0; pair < TILE_ROWS / 2; pair++) {
    sorted[row_at(2 * pair)] = sums[2 * pair] * factor;
    sorted[row_at(2 * pair + 1)] = sums[2 * pair + 1] * factor;
  }
  __builtin_memcpy(sums, sorted, sizeof sorted);
}
