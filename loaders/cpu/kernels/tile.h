// One block of a vector of rows, as the matmul methods see it: words of four codes in the order of
// their columns, and a scale and a min for each group.

#include "readers.h"

// `Type` is a decoder, and `Layout` has the readers.
template <template <template <int> class> class Type, class Layout, int BYTES>
struct Tile {
  template <int LANE>
  using Block = Type<Layout::template Quarter<LANE>::template Reader>;

  static constexpr int COLS = Block<0>::COLS, GROUP = Block<0>::GROUP, GROUPS = COLS / GROUP;
  static constexpr int ZERO = Block<0>::ZERO, BITS = Block<0>::BITS;
  static constexpr bool HAS_MIN = Block<0>::HAS_MIN, IS_PACKED = Layout::ROWS_SIDE_BY_SIDE > 1;
  static constexpr int BLOCK_STRIDE = Layout::ROWS_SIDE_BY_SIDE * BYTES;
  BlockPlace place;

  INLINE Tile(const TileRows& matrix, i64 tile_row, i64 block, int part) {
    const i64 row_bytes = matrix.cols / COLS * BYTES, first_row = TILE_ROWS * tile_row;
    const int last_row = min<i64>(matrix.rows - first_row, TILE_ROWS) - 1;
    place = {matrix.bytes + first_row * row_bytes + block * BLOCK_STRIDE, part, last_row, row_bytes};
  }

  // Every use reads the whole block. The compiler keeps only the loads that the use needs, so they
  // come just before it, and the block never has to fit in registers.
  template <int LANE>
  INLINE Block<LANE> read() const {
    Block<LANE> block;
    block.read(place);
    return block;
  }

  template <int G, int I>
  INLINE Word codes(Constant<G>, Constant<I>) const {
    constexpr int INDEX = G * GROUP / 4 + I, IN_STRIP = INDEX % 8;
    constexpr bool IS_PAIRED = Block<0>::RUN == 8;
    return read<IS_PAIRED ? IN_STRIP / 2 : IN_STRIP % 4>().codes(0, INDEX / 8, IS_PAIRED ? IN_STRIP % 2 : IN_STRIP / 4);
  }

  INLINE Real scale(int group) const { return read<0>().scale(0, group); }

  // What is added to each weight of the group.
  INLINE Real offset(int group) const {
    if constexpr (HAS_MIN) return -read<0>().minimum(0, group);
    return Real{};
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

// A tile's block once it is decoded, for use with many tokens.
template <class Tile>
struct Decoded {
  Word words[Tile::GROUPS][Tile::GROUP / 4];
  Real scales[Tile::GROUPS], offsets[Tile::GROUPS];

  NO_INLINE void decode(const Tile tile) __restrict {
    for_constants<Tile::GROUPS>([&](auto group) INLINED {
      tile.prefetch_share(group, Tile::GROUPS);
      for_constants<Tile::GROUP / 4>([&](auto i) INLINED { words[group][i] = tile.codes(group, i); });
      scales[group] = tile.scale(group);
      if constexpr (Tile::HAS_MIN) offsets[group] = tile.offset(group);
    });
  }

  INLINE Word codes(int group, int i) const { return words[group][i]; }
  INLINE Real scale(int group) const { return scales[group]; }
  INLINE Real offset(int group) const { return offsets[group]; }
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
