// The order in which a matrix's panels are multiplied, and the prefetching of each during the one before.

#include "tile.h"

// Prefetches a panel of COLS columns at an even rate. In bursts, the requests would wait for room in
// the CPU's queue, and memory would be idle between them.
//
// Time is counted in what one token takes with one strip of one vector of rows.
template <class Tile, int COLS>
class NextPanel {
  // The bytes lie in runs: one for each tile row, or in raw blocks one for each row.
  static constexpr int RUN_ROWS = Tile::IS_PACKED ? TILE_ROWS : 1, RUNS = PANEL_TILE_ROWS * TILE_ROWS / RUN_ROWS;
  static constexpr int RUN_LINES = ceil_div(COLS / Tile::COLS * Tile::BLOCK_STRIDE, 64) + !Tile::IS_PACKED;
  static constexpr int STRIPS = PANEL_VECTORS * COLS / 32, FRACTION_BITS = 16;
  const u8* first;
  i64 run_stride;
  // In lines, with a fraction.
  u32 position = 0, rate;

 public:
  static constexpr int DECODING_TIME = 2;

  INLINE NextPanel(const BlockPlace& place, int tokens)
      : first(place.first),
        run_stride(RUN_ROWS * place.row_bytes),
        rate((RUNS * RUN_LINES << FRACTION_BITS) / (STRIPS * (DECODING_TIME + tokens))) {}

  // Requests the lines that fall due in `time`.
  INLINE void prefetch_burst(int time) {
    const u32 line = position >> FRACTION_BITS;
    position += time * rate;
    const u32 end = position >> FRACTION_BITS;
    NO_UNROLL for (u32 i = line; i < end; i++) prefetch_near(first + i % RUNS * run_stride + i / RUNS * 64);
  }

  // The same for a short time, and where it can, without a branch.
  template <int TIME>
  INLINE void prefetch_during() {
    if constexpr (Tile::IS_PACKED) {
      const u32 line = position >> FRACTION_BITS;
      position += TIME * rate;
      // As many lines as the highest rate needs. At a lower one, some are requested again.
      constexpr int LEAST_TOKENS = max(TIME / PANEL_VECTORS, 2);
      constexpr int LINES = ceil_div(RUNS * RUN_LINES * TIME, STRIPS * (DECODING_TIME + LEAST_TOKENS));
      constexpr int IN_EACH_RUN = ceil_div(LINES, RUNS);
      const u8* start = first + line / RUNS * 64;
      UNROLL for (int i = 0; i < IN_EACH_RUN * RUNS; i++) prefetch_near(start + i % RUNS * run_stride + i / RUNS * 64);
    } else {
      prefetch_burst(TIME);
    }
  }
};

// Calls body(place, next) for each panel of COLS columns. `strip_bytes` is the size of one token's
// activations for 32 columns.
//
// Panels go along the rows, as memory does, but only for as many columns as leave the tokens'
// activations in the L2 cache. Then they go down the rows, and then on to the next such columns.
template <class Tile, int COLS, class Body>
INLINE void for_panels(const TileRows& matrix, int tokens, int strip_bytes, const Body& body) {
  constexpr int CACHED_BYTES = 128 << 10;
  const i64 width = max(CACHED_BYTES / (tokens * strip_bytes * (COLS / 32)), 1) * COLS;
  for (i64 left = 0; left < matrix.cols; left += width) {
    const i64 right = min(left + width, matrix.cols);
    for (i64 row = 0; row < matrix.count; row += PANEL_TILE_ROWS) {
      for (i64 col = left; col < right; col += COLS) {
        i64 next_row = row;
        i64 next_col = col + COLS;
        if (next_col >= right) {
          next_row += PANEL_TILE_ROWS;
          next_col = left;
        }
        // After the last panel, this thread most likely goes on with the matrix's next rows.
        if (next_row >= matrix.count) {
          next_row = right < matrix.cols ? 0 : matrix.count;
          next_col = right < matrix.cols ? right : 0;
        }
        NextPanel<Tile, COLS> next(Tile::place_of(matrix, matrix.first + next_row, next_col / Tile::COLS, 0), tokens);
        body(PanelPlace{row, col, int(min<i64>(COLS, right - col))}, next);
      }
    }
  }
}
