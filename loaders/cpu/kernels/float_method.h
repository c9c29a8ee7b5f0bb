// Decodes tiles to float32, a few hundred columns at a time, and multiplies in float32.

#include "tile.h"

template <class Tile>
struct FloatMethod {
  // As many tokens at a time as leave their sums in registers.
  static constexpr int TOKENS = LANES == 16 ? 12 : 6;
  // 16 KiB of weights, which stay in the L1 cache. Summing each panel by itself also keeps
  // rounding errors from growing with the number of columns.
  static constexpr int PANEL_COLS = 256;
  using Column = Real[PARTS];

  // Only the last addition can round, so these are ggml's values bit for bit.
  static NO_INLINE void decode(const BlockPlace& place, Column* columns) {
    typename Tile::Strip strips[Tile::STRIPS];
    Tile::decode(place, strips, 1);
    const int part = place.part;
    NO_UNROLL for (const auto& strip : strips) {
      UNROLL for (int col = 0; col < 32; col++) {
        const Real scale = strip.scales[col / Tile::GROUP];
        const Real code = to_real(Ints(byte_of(strip.words[col / 4], col % 4)) - Tile::ZERO);
        columns[col][part] = Tile::HAS_MIN ? multiply_add(scale, code, strip.offsets[col / Tile::GROUP]) : scale * code;
      }
      columns += 32;
    }
  }

  static void dequantize(const TileRows& matrix, const i64* ids, int count, float* to) {
    Column columns[Tile::COLS];
    int positions[TILE_ROWS];
    bool is_wanted[PARTS] = {};
    for (int position = 0; position < TILE_ROWS; position++) positions[row_at(position)] = position;
    for (int i = 0; i < count; i++) is_wanted[positions[ids[i] % TILE_ROWS] / LANES] = true;
    for (i64 block = 0; block < matrix.cols / Tile::COLS; block++) {
      for (int part = 0; part < PARTS; part++) {
        if (is_wanted[part]) decode(Tile::place_of(matrix, matrix.first, block, part), columns);
      }
      for (int i = 0; i < count; i++) {
        const float* from = reinterpret_cast<const float*>(columns) + positions[ids[i] % TILE_ROWS];
        float* row = to + i * matrix.cols + block * Tile::COLS;
        for (int col = 0; col < Tile::COLS; col++) row[col] = from[TILE_ROWS * col];
      }
    }
  }

  static i64 prepared_bytes(i64 cols) { return cols * sizeof(float); }
  static void prepare(const float* x, i64 cols, u8* prepared) { __builtin_memcpy(prepared, x, cols * sizeof *x); }

  static INLINE void add_panel(const Column* panel, int cols, const float* const (&x)[TOKENS], bool is_first,
                               float* out, int stride) {
    Real sums[TOKENS][PARTS] = {};
    _Pragma("GCC unroll 4") for (i64 col = 0; col < cols; col++) {
      UNROLL for (int t = 0; t < TOKENS; t++) {
        UNROLL for (int v = 0; v < PARTS; v++) sums[t][v] = multiply_add(panel[col][v], splat(x[t][col]), sums[t][v]);
      }
    }
    UNROLL for (int t = 0; t < TOKENS; t++) {
      UNROLL for (int v = 0; v < PARTS; v++) {
        float* to = out + t * stride + LANES * v;
        store(to, is_first ? sums[t][v] : load<Real>(to) + sums[t][v]);
      }
    }
  }

  static void multiply(const TileRows& matrix, const u8* const* prepared, int tokens, float* sums, int stride) {
    Column panel[PANEL_COLS];
    for (i64 first = 0; first < matrix.cols; first += PANEL_COLS) {
      const int cols = min<i64>(PANEL_COLS, matrix.cols - first);
      for (i64 row = 0; row < matrix.count; row++) {
        for (int col = 0; col < cols; col += Tile::COLS) {
          for (int part = 0; part < PARTS; part++) {
            decode(Tile::place_of(matrix, matrix.first + row, (first + col) / Tile::COLS, part), panel + col);
          }
        }
        for (int start = 0; start < tokens; start += TOKENS) {
          const float* x[TOKENS];
          UNROLL for (int t = 0; t < TOKENS; t++) {
            x[t] = reinterpret_cast<const float*>(prepared[min(start + t, tokens - 1)]) + first;
          }
          add_panel(panel, cols, x, first == 0, sums + start * stride + TILE_ROWS * row, stride);
        }
      }
    }
    for (int t = 0; t < tokens; t++) {
      for (i64 row = 0; row < matrix.count; row++) sort_sums(sums + t * stride + TILE_ROWS * row, 1);
    }
  }
};
