// The kernel for a quantized type: which method each kind of activations and each batch gets.

#include "float_method.h"
#include "integer_panels.h"
#include "integer_stream.h"

// Three planes of integers are twice as fast as float32 for a few tokens, and slower for many.
template <class Tile>
constexpr Kernel exact_kernel() {
  using Token = Rounded<Tile, 3>;
  using Floats = FloatMethod<Tile>;
  const Method few{Token::prepared_bytes, Token::prepare, IntegerStream<Tile, 3, 1>::multiply};
  const Method many{Floats::prepared_bytes, Floats::prepare, Floats::multiply};
  return {few, many, 4, Floats::dequantize};
}

template <class Tile>
void multiply_int8(const TileRows& matrix, const u8* const* prepared, int tokens, float* sums, int stride) {
  // Up to this many tokens are faster without a panel.
  constexpr int MOST_STREAMED = LANES == 16 ? 4 : 2;
  if constexpr (Winograd<Tile, 1>::IS_USED) {
    // Fewer tokens do not repay its work on the panel. A batch in self_tests.py must be larger.
    constexpr int LEAST_PAIRED = 48;
    if (tokens >= LEAST_PAIRED) return IntegerPanels<Tile, true>::multiply(matrix, prepared, tokens, sums, stride);
  }
  if (tokens > MOST_STREAMED) return IntegerPanels<Tile, false>::multiply(matrix, prepared, tokens, sums, stride);
  for_constants<MOST_STREAMED + 1, 1>([&](auto count) INLINED {
    if (tokens == count) IntegerStream<Tile, 1, count>::multiply(matrix, prepared, tokens, sums, stride);
  });
}

template <class Tile>
constexpr Kernel int8_kernel() {
  using Token = Rounded<Tile, 1>;
  const Method method{Token::prepared_bytes, Token::prepare, multiply_int8<Tile>};
  return {method, method, 1, FloatMethod<Tile>::dequantize};
}
