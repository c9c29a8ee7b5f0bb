// The floating-point formats. All arithmetic is in double, which is then rounded once more. That
// changes no sum, product, quotient or root, and about one fma in 2^29 by one unit in the last place.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "program.h"

inline float flushed(float value) { return std::abs(value) < 0x1p-126f ? value * 0 : value; }

inline double from_f16(u64 bits) {
  const u64 magnitude = bits & 0x7fff;
  const double normal = std::bit_cast<double>((magnitude << 42) + (u64(magnitude < 0x7c00 ? 1008 : 2016) << 52));
  const double value = magnitude < 0x400 ? i32(magnitude) * 0x1p-24 : normal;
  return std::bit_cast<double>(std::bit_cast<u64>(value) | (bits & 0x8000) << 48);
}

inline double from_bf16(u64 bits) { return std::bit_cast<float>(u32(bits << 16)); }

// Rounds to nearest, ties to even. Adding a power of two whose last place is the result's does the
// rounding, and leaves the number of those units in the sum's low bits.
template <int FRACTION_BITS, int BIAS>
u64 to_half(double value) {
  constexpr u64 LEAST_EXPONENT = 1024 - BIAS, INFINITE = (2 * BIAS + 1) << FRACTION_BITS;
  const double magnitude = std::min(std::abs(value), 0x1p200);
  const u64 exponent = std::max(std::bit_cast<u64>(magnitude) >> 52, LEAST_EXPONENT);
  const u64 power = (exponent + 52 - FRACTION_BITS) << 52;
  const u64 units = std::bit_cast<u64>(magnitude + std::bit_cast<double>(power)) - power;
  const u64 bits = std::min(((exponent - LEAST_EXPONENT) << FRACTION_BITS) + units, INFINITE);
  return value != value ? 0x7fff : bits | std::bit_cast<u64>(value) >> 63 << 15;
}

// `element` picks one half of a pair.
inline Reals decode(const Bits& bits, const Operand& operand, int element = 0) {
  const int shift = 16 * element;
  if (operand.format == F16) return each_lane<double>([=](u64 a) { return from_f16(a >> shift); }, bits);
  if (operand.format == BF16) return each_lane<double>([=](u64 a) { return from_bf16(a >> shift); }, bits);
  if (operand.format == F64) return std::bit_cast<Reals>(bits);
  if (!operand.flushes) return each_lane<double>([](u64 a) { return std::bit_cast<float>(u32(a)); }, bits);
  return each_lane<double>([](u64 a) { return flushed(std::bit_cast<float>(u32(a))); }, bits);
}

inline Bits encode(const Reals& values, const Operand& operand) {
  if (operand.format == F16) return each_lane<u64>([](double a) { return to_half<10, 15>(a); }, values);
  if (operand.format == BF16) return each_lane<u64>([](double a) { return to_half<7, 127>(a); }, values);
  if (operand.format == F64) return std::bit_cast<Bits>(values);
  if (!operand.flushes) return each_lane<u64>([](double a) { return std::bit_cast<u32>(float(a)); }, values);
  return each_lane<u64>([](double a) { return std::bit_cast<u32>(flushed(float(a))); }, values);
}
