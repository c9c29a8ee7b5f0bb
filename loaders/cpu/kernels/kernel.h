// What the library of one type and layout gives to product.h, which is compiled apart from it.

#include "vectors.h"

// Rows are handed out in multiples of a tile's height, whatever the layout.
constexpr int TILE_ROWS = 16;
// A kernel may take tokens several at a time, and so write sums for a few that do not exist. Their
// number, rounded up to a multiple of this, is always enough.
constexpr int TOKEN_MULTIPLE = 24;
// The most in one call.
constexpr int MOST_TOKENS = 11 * TOKEN_MULTIPLE;

// Some tile rows of a matrix that starts at `bytes`. Its last may have fewer than 16 rows.
struct TileRows {
  const u8* bytes;
  i64 rows, cols;
  i64 first, count;
};

// A way to multiply. Each token's activations are first prepared once, for all rows.
struct Method {
  i64 (*prepared_bytes)(i64 cols);
  void (*prepare)(const float* x, i64 cols, u8* prepared);
  // Writes sums[token * stride + row], for whole tile rows, counted from the first of them. It may
  // also overwrite those of one more tile row.
  void (*multiply)(const TileRows&, const u8* const* prepared, int tokens, float* sums, int stride);
};

struct Kernel {
  // One method for up to `few_tokens` tokens of a matrix, and one for more.
  Method few, many;
  int few_tokens;
  // Writes the weights of the rows `ids`, all of them in one tile row, one row after another.
  void (*dequantize)(const TileRows&, const i64* ids, int count, float* to);
};
