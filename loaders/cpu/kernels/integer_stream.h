// Multiplies a few tokens' rounded activations by each strip as soon as it is decoded.

#include "strip_product.h"

// T is the number of tokens at a time.
template <class Tile, int PLANES, int T>
struct IntegerStream {
  static_assert(T == 1 || PLANES == 1, "only with one plane do all tokens list the same blocks");
  using Token = Rounded<Tile, PLANES>;
  using Strips = StripProduct<Tile, PLANES>;
  static constexpr bool SUMS_BLOCKS = Strips::SUMS_BLOCKS;
  // The planes of all the tokens, and their sums for one vector of rows.
  static constexpr int N = T * PLANES;
  using Sums = Real[N][1];

  static INLINE void add_block(const Tile& tile, const typename Token::Block* (&blocks)[T], Sums& totals) {
    // Or the compiler broadcasts a block's activations once for all parts, and spills them.
    if constexpr (Tile::STRIPS * T > 1) {
      UNROLL for (int t = 0; t < T; t++) hide_from_compiler(blocks[t]);
    }
    Sums sums, block_sums;
    clear(block_sums);
    UNROLL for (int n = 0; n < N; n++) sums[n][0] = totals[n][0];
    tile.for_strips([&](int index, const typename Tile::Strip& strip) INLINED {
      tile.prefetch_share(index);
      const typename Token::Plane* planes[N];
      UNROLL for (int n = 0; n < N; n++) planes[n] = &blocks[n / PLANES]->planes[index][n % PLANES];
      typename Strips::Operands operands;
      operands.template take<false>(strip);
      Strips::add_codes(&operands, planes, SUMS_BLOCKS ? block_sums : sums);
      Strips::subtract_mins(&operands, planes, sums);
      UNROLL for (int n = 0; n < N; n++) {
        // Or the compiler issues all of a block's prefetches at once, and they stall on a full queue.
        if constexpr (Tile::HAS_MIN || !SUMS_BLOCKS) sums[n][0] = computed_here(sums[n][0]);
        if constexpr (SUMS_BLOCKS) block_sums[n][0] = computed_here(block_sums[n][0]);
      }
    });
    UNROLL for (int n = 0; n < N; n++) {
      if constexpr (SUMS_BLOCKS) sums[n][0] = multiply_add(block_sums[n][0], tile.factor(), sums[n][0]);
      totals[n][0] = sums[n][0];
    }
  }

  // Memory sets the pace here.
  static NO_INLINE void multiply_row(const TileRows matrix, i64 tile_row, const u8* const* prepared, float* out,
                                     int stride) {
    Sums totals[PARTS] = {};
    Tile::for_blocks_and_parts(Token::in(prepared[0]).count, [&](int listed, int part) INLINED {
      const typename Token::Block* blocks[T];
      UNROLL for (int t = 0; t < T; t++) blocks[t] = &Token::in(prepared[t]).blocks[listed];
      int index = listed;
      if constexpr (Token::MOST_LISTINGS > 1) index = blocks[0]->index[0];
      add_block(Tile(Tile::place_of(matrix, tile_row, index, part)), blocks, totals[part]);
    });
    for (int t = 0; t < T; t++) {
      for (int part = 0; part < PARTS; part++) {
        Real total = totals[part][(t + 1) * PLANES - 1][0];
        for (int plane = PLANES - 2; plane >= 0; plane--) total += totals[part][t * PLANES + plane][0];
        store(out + t * stride + part * LANES, total);
      }
      sort_sums(out + t * stride, Token::in(prepared[t]).unit);
    }
  }

  // `tokens` is a multiple of T.
  static void multiply(const TileRows& matrix, const u8* const* prepared, int tokens, float* sums, int stride) {
    for (i64 row = 0; row < matrix.count; row++) {
      for (int t = 0; t < tokens; t += T) {
        multiply_row(matrix, matrix.first + row, prepared + t, sums + t * stride + TILE_ROWS * row, stride);
      }
    }
  }
};
