// One block of a vector of rows, as the matmul methods see it: strips of 32 decoded columns.

#include "readers.h"

// Many tokens are multiplied by a panel of decoded weights. It has at least two vectors of rows, so
// that each activation that is loaded serves two multiplications.
constexpr int PANEL_VECTORS = max(PARTS, 2), PANEL_TILE_ROWS = PANEL_VECTORS / PARTS;

// Words of four codes in the order of their columns. Each group of columns has a scale, and a min
// that is subtracted from each of its weights.
template <int GROUP>
struct Strip {
  static constexpr int GROUPS = 32 / GROUP;
  Word words[8];
  Real scales[GROUPS], mins[GROUPS];
  // In some types, a scale is the block's factor times a small whole number.
  Ints multipliers[GROUPS];
};

// Where a panel lies in some tile rows: from number `row` of those on, and in `cols` columns.
struct PanelPlace {
  i64 row, first_col;
  int cols;
};

struct FineScales;

// `Type` is a decoder, and `Layout` has the readers.
template <template <template <int> class> class Type, class Layout, int BYTES>
struct Tile {
  template <int LANE>
  using Block = Type<Layout::template Quarter<LANE>::template Reader>;

  static constexpr int COLS = Block<0>::COLS, GROUP = Block<0>::GROUP, GROUPS = COLS / GROUP, STRIPS = COLS / 32;
  static constexpr int ZERO = Block<0>::ZERO, BITS = Block<0>::BITS, STORED_BITS = 8 * BYTES / COLS;
  static constexpr bool HAS_MIN = Block<0>::HAS_MIN, IS_PACKED = Layout::ROWS_SIDE_BY_SIDE > 1;
  static constexpr int BLOCK_STRIDE = Layout::ROWS_SIDE_BY_SIDE * BYTES;
  // The IQ1, IQ2 and IQ3 types, whose strips take hundreds of instructions each.
  static constexpr bool HAS_GRID = __is_base_of(FineScales, Block<0>);
  // NVFP4's multipliers are floats.
  static constexpr bool HAS_WHOLE_MULTIPLIERS = COLS >= 128;
  // Strips whose codes share bytes are decoded together.
  static constexpr int STRIPS_AT_ONCE = min(STRIPS, HAS_GRID ? 1 : BITS % 4 ? 4 : 2);
  using Strip = ::Strip<GROUP>;
  const BlockPlace place;
  const typename Layout::template Source<BYTES> source;

  static INLINE BlockPlace place_of(const TileRows& matrix, i64 tile_row, i64 block, int part) {
    const i64 row_bytes = matrix.cols / COLS * BYTES, first_row = TILE_ROWS * tile_row;
    const int last_row = min<i64>(matrix.rows - first_row, TILE_ROWS) - 1;
    return {matrix.bytes + first_row * row_bytes + block * BLOCK_STRIDE, part, last_row, row_bytes};
  }

  INLINE Tile(const BlockPlace& place) : place(place), source(place) {}

  INLINE Real factor() const {
    Block<0> block;
    block.read(source);
    return block.factor(0);
  }

  // The decoders of the four quarters of each strip's columns.
  struct Quarters {
    Block<0> first;
    Block<1> second;
    Block<2> third;
    Block<3> fourth;

    template <class Body>
    INLINE void for_each(const Body& body) {
      body(first, 0);
      body(second, 1);
      body(third, 2);
      body(fourth, 3);
    }
  };

  static INLINE Strip decode_strip(const Block<0>& scales, Quarters& quarters, int index) {
    Strip strip;
    quarters.for_each([&](const auto& block, int lane) INLINED {
      strip.words[Block<0>::RUN == 8 ? 2 * lane : lane] = block.codes(0, index, 0);
      strip.words[Block<0>::RUN == 8 ? 2 * lane + 1 : lane + 4] = block.codes(0, index, 1);
    });
    for_constants<Strip::GROUPS>([&](auto in_strip) INLINED {
      const int group = index * Strip::GROUPS + in_strip;
      strip.scales[in_strip] = scales.scale(0, group);
      if constexpr (HAS_MIN) strip.mins[in_strip] = scales.minimum(0, group);
      if constexpr (HAS_WHOLE_MULTIPLIERS) strip.multipliers[in_strip] = Ints(scales.multiplier(0, group));
    });
    return strip;
  }

  // Calls body(index, strip) for each strip.
  template <class Body>
  INLINE void for_strips(const Body& body) const {
    Block<0> scales;
    scales.read(source);
    // The compiler keeps only the loads that these strips need. If it read the block just once, it
    // would load all the codes at the start, and spill them.
    const auto some_strips = [&](int first) INLINED {
      Quarters quarters;
      const auto& own_source = source.anew();
      quarters.for_each([&](auto& block, int) INLINED { block.read(own_source); });
      for_constants<STRIPS_AT_ONCE>([&](auto i) INLINED { body(first + i, decode_strip(scales, quarters, first + i)); });
    };
    if constexpr (HAS_GRID) {
      // The mask tells the compiler the index's range.
      for_rolled(STRIPS, [&](int index) INLINED { some_strips(index & (STRIPS - 1)); });
    } else {
      for_constants<STRIPS / STRIPS_AT_ONCE>([&](auto turn) INLINED { some_strips(turn * STRIPS_AT_ONCE); });
    }
  }

  // Calls body(block, part) for each of `blocks` blocks, and each vector of a tile's rows.
  template <class Body>
  static INLINE void for_blocks_and_parts(int blocks, const Body& body) {
    if constexpr (STRIPS == 1 || PARTS == 1) {
      // Only short blocks are worth unrolling.
      for (int block = 0; block < blocks; block++) {
        UNROLL for (int part = 0; part < PARTS; part++) body(block, part);
      }
    } else if constexpr (IS_PACKED) {
      for (int block = 0; block < blocks; block++) for_rolled(PARTS, [&](int part) INLINED { body(block, part); });
    } else {
      // In this order, the addresses of the rows are computed just once.
      for_rolled(PARTS, [&](int part) INLINED {
        for_rolled(blocks, [&](int block) INLINED { body(block, part); });
      });
    }
  }

  // Calls body(tile, block, vector) for each block of each vector of a panel's rows. Past the end of
  // `matrix`, its last tile row is repeated.
  template <class Body>
  static INLINE void for_panel_blocks(const TileRows& matrix, PanelPlace panel, const Body& body) {
    for_rolled(PANEL_VECTORS, [&](int vector) INLINED {
      const i64 tile_row = matrix.first + min(panel.row + vector / PARTS, matrix.count - 1);
      BlockPlace place = place_of(matrix, tile_row, panel.first_col / COLS, vector % PARTS);
      for_rolled(panel.cols / COLS, [&](int block) INLINED {
        body(Tile(place), block, vector);
        place.first += BLOCK_STRIDE;
      });
    });
  }

  // Prefetches strip `index`'s share of the bytes that will be read a little later. Spread over
  // the work like this, the requests keep memory busy without ever filling the CPU's queue.
  INLINE void prefetch_share(int index) const {
    if constexpr (IS_PACKED) {
      // A tile's last bytes may be the first that are needed, so the distance counts from its end.
      constexpr int PART_LINES = ceil_div(BLOCK_STRIDE, 64 * PARTS);
      const u8* own = place.first + BLOCK_STRIDE + 64 * PART_LINES * place.part;
      UNROLL for (int line = 0; line < PART_LINES; line++) {
        if (line * STRIPS / PART_LINES == index) prefetch_stream(own + 64 * line);
      }
    } else {
      constexpr int ROWS = ceil_div(LANES, STRIPS);
      UNROLL for (int i = 0; i < ROWS; i++) {
        const u8* row = place.first + (LANES * place.part + index * ROWS + i) * place.row_bytes;
        UNROLL for (int at = 0; at < BYTES; at += 64) {
          prefetch(row + TILE_ROWS * place.row_bytes + at);
          prefetch_near(row + 2 * BYTES + at);
        }
      }
    }
  }
};

template <int FIRST>
constexpr int positions_from(int lane) { return position_of(FIRST + lane); }

// Puts 16 sums that are in the vectors' order into the order of their rows, and scales them.
INLINE void sort_sums(float* sums, float factor) {
  if constexpr (PARTS <= 2) {
    const Word low = load<Word>(sums);
    const Word high = load<Word>(sums + TILE_ROWS - LANES);
    for_constants<PARTS>([&](auto part) INLINED {
      store(sums + part * LANES, Real(shuffle<positions_from<part * LANES>>(low, high)) * factor);
    });
  } else {
    float sorted[TILE_ROWS];
    for (int row = 0; row < TILE_ROWS; row++) sorted[row] = sums[position_of(row)] * factor;
    __builtin_memcpy(sums, sorted, sizeof sorted);
  }
}
