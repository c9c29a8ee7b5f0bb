// Decodes tiles to float32, a few hundred columns at a time, and multiplies in float32.

#include "panels.h"

template <class Tile>
struct FloatMethod {
  // As many tokens at a time as leave their sums in registers.
  static constexpr int TOKENS = LANES == 16 ? 12 : 6;
  // 16 KiB of weights, which stay in the L1 cache. Summing each panel by itself also keeps
  // rounding errors from growing with the number of columns.
  using Column = Real[PANEL_VECTORS];
  static constexpr int PANEL_COLS = (16 << 10) / sizeof(Column), DECODED_COLS = 256;
  using Strips = typename Tile::Strip[PANEL_VECTORS];

  static NO_INLINE void decode(const TileRows matrix, PanelPlace place, Strips* __restrict strips) {
    Tile::for_panel_blocks(matrix, place, [&](const Tile& tile, int block, int vector) INLINED {
      tile.for_strips([&](int index, const typename Tile::Strip& strip) INLINED {
        typename Tile::Strip& own = strips[block * Tile::STRIPS + index][vector];
        for_constants<8>([&](auto i) INLINED { own.words[i] = strip.words[i]; });
        for_constants<Tile::Strip::GROUPS>([&](auto group) INLINED {
          own.scales[group] = strip.scales[group];
          if constexpr (Tile::HAS_MIN) own.mins[group] = strip.mins[group];
        });
      });
    });
  }

  // Only the last addition can round, so these are ggml's values bit for bit.
  static NO_INLINE void expand(const Strips* strips, int cols, Column* columns) {
    for (; cols; cols -= 32, strips++, columns += 32) {
      NO_UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
        const typename Tile::Strip& strip = (*strips)[v];
        UNROLL for (int col = 0; col < 32; col++) {
          const Real scale = strip.scales[col / Tile::GROUP];
          const Real code = to_real(Ints(byte_of(strip.words[col / 4], col % 4)) - Tile::ZERO);
          columns[col][v] = Tile::HAS_MIN ? multiply_add(scale, code, -strip.mins[col / Tile::GROUP]) : scale * code;
        }
      }
    }
  }

  static void dequantize(const TileRows& matrix, const i64* ids, int count, float* to) {
    Strips strips[Tile::STRIPS];
    Column columns[Tile::COLS];
    for (i64 first = 0; first < matrix.cols; first += Tile::COLS) {
      decode(matrix, {0, first, Tile::COLS}, strips);
      expand(strips, Tile::COLS, columns);
      for (int i = 0; i < count; i++) {
        const int position = position_of(ids[i] % TILE_ROWS);
        float* row = to + i * matrix.cols + first;
        NO_UNROLL for (int col = 0; col < Tile::COLS; col++) {
          row[col] = columns[col][position / LANES][position % LANES];
        }
      }
    }
  }

  static i64 prepared_bytes(i64 cols) { return cols * sizeof(float); }
  static void prepare(const float* x, i64 cols, u8* prepared) { __builtin_memcpy(prepared, x, cols * sizeof *x); }

  // `x` has the activations of these tokens, and then those of the next, which are prefetched.
  static INLINE void add_panel(const Column* panel, int cols, const float* const* x, i64 first,
      float* out, int stride) {
    Real sums[TOKENS][PANEL_VECTORS] = {};
    for (i64 line = first; line < first + cols; line += 16, panel += 16) {
      const float* own[TOKENS];
      UNROLL for (int t = 0; t < TOKENS; t++) own[t] = x[t] + line, prefetch_near(x[TOKENS + t] + line);
      _Pragma("GCC unroll 4") for (i64 col = 0; col < 16; col++) {
        UNROLL for (int t = 0; t < TOKENS; t++) {
          const Real factor = splat(own[t][col]);
          UNROLL for (int v = 0; v < PANEL_VECTORS; v++) sums[t][v] = multiply_add(panel[col][v], factor, sums[t][v]);
        }
      }
    }
    UNROLL for (int t = 0; t < TOKENS; t++) {
      UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
        float* to = out + t * stride + LANES * v;
        store(to, first ? load<Real>(to) + sums[t][v] : sums[t][v]);
      }
    }
  }

  static void multiply(const TileRows& matrix, const u8* const* prepared, int tokens, float* sums, int stride) {
    Strips strips[DECODED_COLS / 32];
    Column panel[PANEL_COLS];
    const float* x[MOST_TOKENS + TOKENS];
    for (int t = 0; t < round_up(tokens, TOKENS) + TOKENS; t++) {
      x[t] = reinterpret_cast<const float*>(prepared[min(t, tokens - 1)]);
    }
    using Next = NextPanel<Tile, DECODED_COLS>;
    const int padded_tokens = round_up(tokens, TOKENS);
    for_panels<Tile, DECODED_COLS>(matrix, padded_tokens, 32 * sizeof(float), [&](PanelPlace place, Next& next) INLINED {
      decode(matrix, place, strips);
      for (int col = 0; col < place.cols; col += PANEL_COLS) {
        const int cols = min(PANEL_COLS, place.cols - col);
        expand(strips + col / 32, cols, panel);
        const int count = cols / 32;
        for (int i = 0; i < count; i++) next.template prefetch_during<Next::DECODING_TIME * PANEL_VECTORS>();
        for (int start = 0; start < tokens; start += TOKENS) {
          for (int i = 0; i < count; i++) next.template prefetch_during<TOKENS * PANEL_VECTORS>();
          float* out = sums + start * stride + TILE_ROWS * place.row;
          add_panel(panel, cols, x + start, place.first_col + col, out, stride);
        }
      }
    });
    for (int t = 0; t < tokens; t++) {
      for (i64 row = 0; row < matrix.count; row++) sort_sums(sums + t * stride + TILE_ROWS * row, 1);
    }
  }
};
