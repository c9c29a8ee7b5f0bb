// The kernel for a matrix of F32, F16 or BF16 numbers. Here a vector's lanes are columns, as the
// rows lie in the file, except in a narrow matrix that many tokens share.

#include "kernel.h"
#include "numbers.h"

template <class Number>
struct Unquantized {
  using Stored = typename Number::Stored;
  static constexpr int ROWS = 4;
  // Summing this many columns by themselves keeps rounding errors from growing with their number.
  static constexpr int PANEL_COLS = 2048;
  // In rows this short, such as a LoRA's, adding up the lanes would take longer than multiplying.
  static constexpr int NARROW_COLS = 128;
  // With fewer tokens, transposing a narrow matrix would not pay.
  static constexpr int LEAST_TOKENS_TO_TRANSPOSE = 16;
  static constexpr int TILE_VECTORS = TILE_ROWS / LANES;

  // A tile row of a narrow matrix, by columns.
  using Transposed = float[NARROW_COLS][TILE_ROWS];

  template <int TOKENS>
  struct TileSums {
    Real of[TOKENS][TILE_VECTORS];
  };

  static INLINE const u8* row_of(const TileRows& matrix, i64 row) {
    return matrix.bytes + min(row, matrix.rows - 1) * matrix.cols * sizeof(Stored);
  }

  // The last columns of a row, which are fewer than a vector.
  static NO_INLINE Real load_end(const u8* from, i64 count) {
    Stored padded[LANES] = {};
    __builtin_memcpy(padded, from, count * sizeof(Stored));
    return Number::load_vector(padded);
  }

  static i64 prepared_bytes(i64 cols) { return round_up(cols, LANES) * sizeof(float); }

  static void prepare(const float* x, i64 cols, u8* prepared) {
    for (i64 col = 0; col < cols; col += LANES) store(prepared + col * sizeof *x, load_some(x + col, cols - col));
  }

  template <int TOKENS>
  static INLINE void add_panel(const TileRows& matrix, i64 first_row, i64 first, const u8* const (&x)[TOKENS],
                               float* out, int stride) {
    const u8* rows[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) rows[r] = row_of(matrix, first_row + r);
    Real sums[TOKENS][ROWS] = {};
    const auto add_column = [&](i64 col, const auto& load_weights) INLINED {
      UNROLL for (int r = 0; r < ROWS; r++) {
        const Real weights = load_weights(rows[r] + col * sizeof(Stored));
        UNROLL for (int t = 0; t < TOKENS; t++) {
          sums[t][r] = multiply_add(weights, load<Real>(x[t] + col * sizeof(float)), sums[t][r]);
        }
      }
    };
    const i64 end = min(first + PANEL_COLS, matrix.cols), next_rows = ROWS * matrix.cols * sizeof(Stored);
    i64 col = first;
    for (; col + LANES <= end; col += LANES) {
      add_column(col, [&](const u8* from) INLINED {
        if constexpr (TOKENS == 1) prefetch(from + next_rows);
        return Number::load_vector(from);
      });
    }
    if (col < end) add_column(col, [&](const u8* from) INLINED { return load_end(from, end - col); });
    UNROLL for (int t = 0; t < TOKENS; t++) {
      UNROLL for (int r = 0; r < ROWS; r++) {
        out[t * stride + r] = (first ? out[t * stride + r] : 0) + sum_of_lanes(sums[t][r]);
      }
    }
  }

  // The sums of every STEP-th column from `first` on. They are added in the order of add_panel and
  // sum_of_lanes, so that a token's result has the same bits in a batch of any size.
  template <int TOKENS, int STEP>
  static INLINE TileSums<TOKENS> sum_columns(const Transposed& weights, i64 first, i64 cols,
                                             const u8* const (&x)[TOKENS]) {
    TileSums<TOKENS> sums = {};
    if constexpr (STEP == LANES) {
      NO_UNROLL for (i64 col = first; col < cols; col += LANES) {
        UNROLL for (int t = 0; t < TOKENS; t++) {
          const Real input = splat(load<float>(x[t] + col * sizeof(float)));
          UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            sums.of[t][v] = multiply_add(load<Real>(weights[col] + v * LANES), input, sums.of[t][v]);
          }
        }
      }
    } else {
      sums = sum_columns<TOKENS, 2 * STEP>(weights, first, cols, x);
      const TileSums<TOKENS> others = sum_columns<TOKENS, 2 * STEP>(weights, first + STEP, cols, x);
      UNROLL for (int t = 0; t < TOKENS; t++) {
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums.of[t][v] += others.of[t][v];
      }
    }
    return sums;
  }

  template <int TOKENS>
  static void multiply_narrow(const TileRows& matrix, const u8* const* prepared, int tokens, float* sums, int stride) {
    for (i64 tile_row = 0; tile_row < matrix.count; tile_row++, sums += TILE_ROWS) {
      alignas(64) Transposed weights;
      for (int r = 0; r < TILE_ROWS; r++) {
        const u8* row = row_of(matrix, (matrix.first + tile_row) * TILE_ROWS + r);
        for (i64 col = 0; col < matrix.cols; col += LANES) {
          const Real values = Number::load_vector(row + col * sizeof(Stored));
          UNROLL for (int lane = 0; lane < LANES; lane++) weights[col + lane][r] = values[lane];
        }
      }
      for (int start = 0; start < tokens; start += TOKENS) {
        const u8* x[TOKENS];
        UNROLL for (int t = 0; t < TOKENS; t++) x[t] = prepared[min(start + t, tokens - 1)];
        const TileSums<TOKENS> tile = sum_columns<TOKENS, 1>(weights, 0, matrix.cols, x);
        UNROLL for (int t = 0; t < TOKENS; t++) {
          UNROLL for (int v = 0; v < TILE_VECTORS; v++) store(sums + (start + t) * stride + v * LANES, tile.of[t][v]);
        }
      }
    }
  }

  template <int TOKENS>
  static void multiply(const TileRows& matrix, const u8* const* prepared, int tokens, float* sums, int stride) {
    if constexpr (TOKENS > 1) {
      const bool is_narrow = 0 < matrix.cols && matrix.cols <= NARROW_COLS && matrix.cols % LANES == 0;
      if (is_narrow && tokens >= LEAST_TOKENS_TO_TRANSPOSE) {
        return multiply_narrow<TOKENS>(matrix, prepared, tokens, sums, stride);
      }
    }
    const i64 first_row = TILE_ROWS * matrix.first, rows = min(TILE_ROWS * matrix.count, matrix.rows - first_row);
    for (i64 row = 0; row < rows; row += ROWS) {
      for (i64 first = 0; first < matrix.cols; first += PANEL_COLS) {
        for (int start = 0; start < tokens; start += TOKENS) {
          const u8* x[TOKENS];
          UNROLL for (int t = 0; t < TOKENS; t++) x[t] = prepared[min(start + t, tokens - 1)];
          add_panel(matrix, first_row + row, first, x, sums + start * stride + row, stride);
        }
      }
    }
  }

  static void dequantize(const TileRows& matrix, const i64* ids, int count, float* to) {
    for (int i = 0; i < count; i++, to += matrix.cols) {
      for (i64 col = 0; col < matrix.cols; col += LANES) {
        const u8* from = row_of(matrix, ids[i]) + col * sizeof(Stored);
        const i64 left = matrix.cols - col;
        store_some(to + col, left < LANES ? load_end(from, left) : Number::load_vector(from), left);
      }
    }
  }

  static constexpr Kernel kernel() {
    return {{prepared_bytes, prepare, multiply<1>}, {prepared_bytes, prepare, multiply<3>}, 1, dequantize};
  }
};
