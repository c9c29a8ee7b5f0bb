// Integer arithmetic and bit operations. Sources arrive extended to 64 bits, and results are cut to
// their type, so one function serves every width.
#pragma once

#include "warp.h"

template <auto FUNCTION, int... SOURCES>
void on_bits(Step& step) {
  step.out(0, each_lane<u64>(FUNCTION, step.in(SOURCES)...));
}

template <auto FUNCTION> constexpr Operation UNARY = on_bits<FUNCTION, 0>;
template <auto FUNCTION> constexpr Operation BINARY = on_bits<FUNCTION, 0, 1>;
template <auto FUNCTION> constexpr Operation TERNARY = on_bits<FUNCTION, 0, 1, 2>;
template <auto FUNCTION> constexpr Operation QUATERNARY = on_bits<FUNCTION, 0, 1, 2, 3>;

// As in PTX, a long shift pushes out every bit.
inline u64 left(u64 a, u64 count) { return count < 64 ? a << count : 0; }
inline u64 right(u64 a, u64 count) { return count < 64 ? a >> count : 0; }
inline i64 signed_right(i64 a, u64 count) { return a >> std::min<u64>(count, 63); }
inline u64 clamped(u64 count) { return std::min<u64>(count, 32); }
inline u64 low_bits(u64 count) { return left(1, count) - 1; }

// Bit 4a + 2b + c of the table is the result for those three bits.
inline u64 look_up(u64 a, u64 b, u64 c, u64 table) {
  const auto choose = [](u64 bits, u64 if_set, u64 if_clear) { return (bits & if_set) | (~bits & if_clear); };
  const auto by_c = [&](int row) { return choose(c, -(table >> (row + 1) & 1), -(table >> row & 1)); };
  return choose(a, choose(b, by_c(6), by_c(4)), choose(b, by_c(2), by_c(0)));
}

inline u64 permute(u64 low, u64 high, u64 selectors) {
  u64 result = 0;
  for (int place = 0; place < 4; place++) {
    const u64 choice = selectors >> 4 * place, byte = (high << 32 | low) >> 8 * (choice & 7) & 0xff;
    result |= (choice & 8 ? -(byte >> 7) & 0xff : byte) << 8 * place;
  }
  return result;
}

// `signs` has the sign bit of a's bytes, if they have one, and in its next byte that of b's.
inline u64 dot_product_of_bytes(u64 a, u64 b, u64 sum, u64 signs) {
  const auto byte = [](u64 word, u64 sign) { return ((word & 0xff) ^ sign) - sign; };
  for (int shift = 0; shift < 32; shift += 8) sum += byte(a >> shift, signs & 0xff) * byte(b >> shift, signs >> 8);
  return sum;
}

inline u64 extract_signed(i64 a, u64 position, u64 length) {
  const u64 above = 64 - std::min<u64>(length, 64);
  return signed_right(left(signed_right(a, position), above), above);
}

inline u64 insert(u64 field, u64 base, u64 position, u64 length) {
  const u64 mask = left(low_bits(length), position);
  return (base & ~mask) | (left(field, position) & mask);
}

inline void pack(Step& step) {
  Bits whole = {};
  for (int part = 0; part < step.instruction.sources; part++) {
    const int shift = 8 * step.sources[0].bytes() * part;
    whole = each_lane<u64>([=](u64 sum, u64 bits) { return sum | bits << shift; }, whole, step.in(part));
  }
  step.out(0, whole);
}

inline void unpack(Step& step) {
  const Bits whole = step.in(0);
  for (int part = 0; part < step.instruction.targets; part++) {
    const int shift = 8 * step.targets[0].bytes() * part;
    step.out(part, each_lane<u64>([=](u64 bits) { return bits >> shift; }, whole));
  }
}

const Operations INTEGER_OPERATIONS = {
    {"mov", UNARY<[](u64 a) { return a; }>},
    {"pack", pack},
    {"unpack", unpack},
    {"selp", TERNARY<[](u64 a, u64 b, u64 is_first) { return is_first ? a : b; }>},
    {"add", BINARY<[](u64 a, u64 b) { return a + b; }>},
    {"sub", BINARY<[](u64 a, u64 b) { return a - b; }>},
    {"neg", UNARY<[](u64 a) { return -a; }>},
    {"abs", UNARY<[](u64 a) { return i64(a) < 0 ? -a : a; }>},
    {"min.s", BINARY<[](i64 a, i64 b) { return a < b ? a : b; }>},
    {"min.u", BINARY<[](u64 a, u64 b) { return a < b ? a : b; }>},
    {"max.s", BINARY<[](i64 a, i64 b) { return a < b ? b : a; }>},
    {"max.u", BINARY<[](u64 a, u64 b) { return a < b ? b : a; }>},
    {"div.s", BINARY<[](i64 a, i64 b) { return b == -1 ? -u64(a) : b ? a / b : POISON; }>},
    {"div.u", BINARY<[](u64 a, u64 b) { return b ? a / b : POISON; }>},
    {"rem.s", BINARY<[](i64 a, i64 b) { return b == -1 ? 0 : b ? a % b : POISON; }>},
    {"rem.u", BINARY<[](u64 a, u64 b) { return b ? a % b : POISON; }>},
    {"mad", TERNARY<[](u64 a, u64 b, u64 c) { return a * b + c; }>},
    {"mad_high.s", QUATERNARY<[](i64 a, i64 b, u64 c, u64 bits) { return u64(__int128(a) * b >> bits) + c; }>},
    {"mad_high.u", QUATERNARY<[](u64 a, u64 b, u64 c, u64 bits) { return u64(__uint128_t(a) * b >> bits) + c; }>},
    {"dp4a", QUATERNARY<[](u64 a, u64 b, u64 c, u64 signs) { return dot_product_of_bytes(a, b, c, signs); }>},
    {"and", BINARY<[](u64 a, u64 b) { return a & b; }>},
    {"or", BINARY<[](u64 a, u64 b) { return a | b; }>},
    {"xor", BINARY<[](u64 a, u64 b) { return a ^ b; }>},
    {"not", UNARY<[](u64 a) { return ~a; }>},
    {"lop3", QUATERNARY<[](u64 a, u64 b, u64 c, u64 table) { return look_up(a, b, c, table); }>},
    {"shl", BINARY<[](u64 a, u64 count) { return left(a, count); }>},
    {"shr.s", BINARY<[](i64 a, u64 count) { return signed_right(a, count); }>},
    {"shr.u", BINARY<[](u64 a, u64 count) { return right(a, count); }>},
    {"shf.l.wrap", TERNARY<[](u64 a, u64 b, u64 count) { return right((b << 32 | a) << count % 32, 32); }>},
    {"shf.r.wrap", TERNARY<[](u64 a, u64 b, u64 count) { return right(b << 32 | a, count % 32); }>},
    {"shf.l.clamp", TERNARY<[](u64 a, u64 b, u64 count) { return right((b << 32 | a) << clamped(count), 32); }>},
    {"shf.r.clamp", TERNARY<[](u64 a, u64 b, u64 count) { return right(b << 32 | a, clamped(count)); }>},
    {"bfe.s", TERNARY<[](i64 a, u64 position, u64 length) { return extract_signed(a, position, length); }>},
    {"bfe.u", TERNARY<[](u64 a, u64 position, u64 length) { return right(a, position) & low_bits(length); }>},
    {"bfi", QUATERNARY<[](u64 a, u64 b, u64 position, u64 length) { return insert(a, b, position, length); }>},
    {"prmt", TERNARY<[](u64 a, u64 b, u64 selectors) { return permute(a, b, selectors); }>},
    {"popc", UNARY<[](u64 a) { return std::popcount(a); }>},
    {"clz", BINARY<[](u64 a, u64 bits) { return bits - std::bit_width(a); }>},
};
