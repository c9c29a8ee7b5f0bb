// The kernel for a matrix of F32, F16 or BF16 numbers. Here a vector's lanes are columns, as the
// rows lie in the file, except in a narrow matrix that many tokens share.

#include "kernel.h"
#include "numbers.h"

// Products in float32, with one column in each lane.
template <class Format>
struct FloatLanes {
  using Number = Format;
  static constexpr int COLS = 1;

  static INLINE Real weights_at(const void* from) { return Number::load_vector(from); }
  static INLINE Real inputs_at(const float* x, i64 left) { return load_some(x, left); }
  static INLINE Real add_products(Real weights, Real inputs, Real sums) { return multiply_add(weights, inputs, sums); }
};

// Where activations may be rounded, AVX-512 multiplies two bfloat16 columns in each lane, for twice the speed.
#if defined(__AVX512BF16__)
struct RoundedBFloat16Lanes {
  using Number = BFloat16;
  static constexpr int COLS = 2;

  static INLINE Real weights_at(const void* from) { return load<Real>(from); }

  static INLINE Real inputs_at(const float* x, i64 left) {
    return Real(_mm512_cvtne2ps_pbh(load_some(x + LANES, left - LANES), load_some(x, left)));
  }

  static INLINE Real add_products(Real weights, Real inputs, Real sums) {
    return _mm512_dpbf16_ps(sums, __m512bh(weights), __m512bh(inputs));
  }
};
#else
using RoundedBFloat16Lanes = FloatLanes<BFloat16>;
#endif

template <class Lanes>
struct Unquantized {
  using Stored = typename Lanes::Number::Stored;
  static constexpr int VECTOR_COLS = LANES * Lanes::COLS, VECTOR_BYTES = VECTOR_COLS * sizeof(Stored);
  // As many rows and tokens at a time as leave their sums in registers.
  static constexpr int ROWS = 4, MANY_TOKENS = LANES == 16 ? 6 : 3;
  // These rows stay in the L2 cache while all the tokens pass, and these columns of a few tokens in
  // the L1 cache. Summing the columns in parts also keeps rounding errors from growing with their number.
  static constexpr int PANEL_ROWS = 32, PANEL_COLS = 1024 * Lanes::COLS;
  // In rows this short, such as a LoRA's, adding up the lanes would take longer than multiplying.
  static constexpr int NARROW_COLS = 128;
  // With fewer tokens, transposing a narrow matrix would not pay.
  static constexpr int LEAST_TOKENS_TO_TRANSPOSE = 16;
  static constexpr int TILE_VECTORS = TILE_ROWS / LANES;

  // A tile row of a narrow matrix, by lanes.
  using Transposed = float[NARROW_COLS / Lanes::COLS][TILE_ROWS];

  template <int TOKENS>
  struct TileSums {
    Real of[TOKENS][TILE_VECTORS];
  };

  // Prefetches the next panel's rows in the order of memory, which is faster than several side by side.
  struct NextRows {
    const u8* position;
    i64 bytes_for_a_step;

    template <int TOKENS>
    INLINE void prefetch_step() {
      UNROLL for (int at = 0; at < ROWS * VECTOR_BYTES; at += 64) (TOKENS == 1 ? prefetch_once : prefetch)(position + at);
      position += bytes_for_a_step;
    }
  };

  static INLINE const u8* row_of(const TileRows& matrix, i64 row) {
    return matrix.bytes + min(row, matrix.rows - 1) * matrix.cols * sizeof(Stored);
  }

  // The last columns of a row, which are fewer than a vector, followed by zeros.
  struct End {
    Stored numbers[VECTOR_COLS] = {};
    NO_INLINE End(const u8* from, i64 count) { __builtin_memcpy(numbers, from, count * sizeof(Stored)); }
  };

  static INLINE i64 prepared_offset(i64 col) { return col * (sizeof(float) / Lanes::COLS); }
  static i64 prepared_bytes(i64 cols) { return prepared_offset(round_up(cols, VECTOR_COLS)); }

  static void prepare(const float* x, i64 cols, u8* prepared) {
    for (i64 col = 0; col < cols; col += VECTOR_COLS) {
      store(prepared + prepared_offset(col), Lanes::inputs_at(x + col, cols - col));
    }
  }

  // Adds the products of ROWS rows to `out`, in a panel's columns from `first` on.
  template <int TOKENS>
  static INLINE void add_rows(const TileRows& matrix, i64 first_row, i64 first, const u8* const (&x)[TOKENS],
                              float* out, int stride, NextRows& next) {
    const u8* rows[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) rows[r] = row_of(matrix, first_row + r);
    Real sums[TOKENS][ROWS];
    clear(sums);
    const auto add_vector = [&](i64 col, const auto& load_weights) INLINED {
      Real inputs[TOKENS];
      UNROLL for (int t = 0; t < TOKENS; t++) inputs[t] = computed_here(load<Real>(x[t] + prepared_offset(col)));
      UNROLL for (int r = 0; r < ROWS; r++) {
        const Real weights = computed_here(load_weights(rows[r] + col * sizeof(Stored)));
        UNROLL for (int t = 0; t < TOKENS; t++) sums[t][r] = Lanes::add_products(weights, inputs[t], sums[t][r]);
      }
    };
    const i64 end = min(first + PANEL_COLS, matrix.cols);
    i64 col = first;
    for (; col + VECTOR_COLS <= end; col += VECTOR_COLS) {
      next.template prefetch_step<TOKENS>();
      add_vector(col, [&](const u8* from) INLINED { return Lanes::weights_at(from); });
    }
    if (col < end) add_vector(col, [&](const u8* from) INLINED { return Lanes::weights_at(End(from, end - col).numbers); });
    UNROLL for (int t = 0; t < TOKENS; t++) {
      const Four before = first ? load<Four>(out + t * stride) : Four{};
      store(out + t * stride, before + sums_of_lanes(sums[t]));
    }
  }

  // The sums of every STEP-th of a row's `cols` lanes from `first` on. They are added in the order of
  // add_rows, so that a token's result has the same bits in a batch of any size.
  template <int TOKENS, int STEP>
  static INLINE TileSums<TOKENS> sum_columns(const Transposed& weights, i64 first, i64 cols,
                                             const u8* const (&x)[TOKENS]) {
    TileSums<TOKENS> sums = {};
    if constexpr (STEP == LANES) {
      NO_UNROLL for (i64 col = first; col < cols; col += LANES) {
        UNROLL for (int t = 0; t < TOKENS; t++) {
          const Real input = splat(load<float>(x[t] + col * sizeof(float)));
          UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            sums.of[t][v] = Lanes::add_products(load<Real>(weights[col] + v * LANES), input, sums.of[t][v]);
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
        for (i64 col = 0; col < matrix.cols; col += VECTOR_COLS) {
          const Real values = Lanes::weights_at(row + col * sizeof(Stored));
          UNROLL for (int lane = 0; lane < LANES; lane++) weights[col / Lanes::COLS + lane][r] = values[lane];
        }
      }
      for (int start = 0; start < tokens; start += TOKENS) {
        const u8* x[TOKENS];
        UNROLL for (int t = 0; t < TOKENS; t++) x[t] = prepared[min(start + t, tokens - 1)];
        const TileSums<TOKENS> tile = sum_columns<TOKENS, 1>(weights, 0, matrix.cols / Lanes::COLS, x);
        UNROLL for (int t = 0; t < TOKENS; t++) {
          UNROLL for (int v = 0; v < TILE_VECTORS; v++) store(sums + (start + t) * stride + v * LANES, tile.of[t][v]);
        }
      }
    }
  }

  template <int TOKENS>
  static void multiply(const TileRows& matrix, const u8* const* prepared, int tokens, float* sums, int stride) {
    if constexpr (TOKENS > 1) {
      const bool is_narrow = 0 < matrix.cols && matrix.cols <= NARROW_COLS && matrix.cols % VECTOR_COLS == 0;
      if (is_narrow && tokens >= LEAST_TOKENS_TO_TRANSPOSE) {
        return multiply_narrow<TOKENS>(matrix, prepared, tokens, sums, stride);
      }
    }
    const i64 first_row = TILE_ROWS * matrix.first, rows = min(TILE_ROWS * matrix.count, matrix.rows - first_row);
    const i64 passes = ceil_div(tokens, TOKENS);
    // With one pass, no row is read again, so a panel need not be large.
    const i64 panel_rows = passes == 1 ? ROWS : PANEL_ROWS;
    for (i64 top = 0; top < rows; top += panel_rows) {
      NextRows next{row_of(matrix, first_row + top + panel_rows), ceil_div(ROWS * VECTOR_BYTES, passes)};
      for (i64 first = 0; first < matrix.cols; first += PANEL_COLS) {
        for (int start = 0; start < tokens; start += TOKENS) {
          const u8* x[TOKENS];
          UNROLL for (int t = 0; t < TOKENS; t++) x[t] = prepared[min(start + t, tokens - 1)];
          for (i64 row = top; row < min(top + panel_rows, rows); row += ROWS) {
            add_rows(matrix, first_row + row, first, x, sums + start * stride + row, stride, next);
          }
        }
      }
    }
  }

  static void dequantize(const TileRows& matrix, const i64* ids, int count, float* to) {
    using Number = typename Lanes::Number;
    for (int i = 0; i < count; i++, to += matrix.cols) {
      for (i64 col = 0; col < matrix.cols; col += LANES) {
        const u8* from = row_of(matrix, ids[i]) + col * sizeof(Stored);
        const i64 left = matrix.cols - col;
        store_some(to + col, left < LANES ? Number::load_vector(End(from, left).numbers) : Number::load_vector(from), left);
      }
    }
  }

  static constexpr Kernel kernel() {
    return {{prepared_bytes, prepare, multiply<1>}, {prepared_bytes, prepare, multiply<MANY_TOKENS>}, 1, dequantize};
  }
};
