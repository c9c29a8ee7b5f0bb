// The kernel for a quantized type: which method each kind of activations and each batch gets.

#include "float_method.h"
#include "integer_method.h"

// Three planes of integers are twice as fast as float32 for a few tokens, and slower for many.
template <class Tile>
constexpr Kernel exact_kernel() {
  using Integers = IntegerMethod<Tile, 3>;
  using Floats = FloatMethod<Tile>;
  return {{Integers::Token::prepared_bytes, Integers::Token::prepare, Integers::template stream<1>},
          {Floats::prepared_bytes, Floats::prepare, Floats::multiply}, 4, Floats::dequantize};
}

template <class Tile>
constexpr Kernel int8_kernel() {
  using Integers = IntegerMethod<Tile, 1>;
  const Method method{Integers::Token::prepared_bytes, Integers::Token::prepare, Integers::multiply};
  return {method, method, 1, FloatMethod<Tile>::dequantize};
}
