// What a warp does as one: shuffles, votes, its barrier, and the tensor cores' mma.
#pragma once

#include "warp.h"

// Only whole warps are supported. The mask of members is the last source.
inline void check_members(const Step& step) {
  const Bits members = step.in(step.instruction.sources - 1);
  for_lanes(step.mask, [&](int lane) {
    if (members[lane] != WHOLE_WARP) throw Fault{"an operation on part of a warp is not modelled"};
  });
}

enum ShuffleMode { FROM_BELOW, FROM_ABOVE, BUTTERFLY, BY_INDEX };

inline void shuffle(Step& step) {
  check_members(step);
  const Bits values = step.in(0), choices = step.in(1), controls = step.in(2);
  const int mode = step.instruction.option;
  Bits results = {}, in_range = {};
  for_lanes(step.mask, [&](int lane) {
    const int choice = choices[lane] & 31, segment = controls[lane] >> 8 & 31;
    const int first = lane & segment, limit = first | (controls[lane] & 31 & ~segment);
    int source = std::array{lane - choice, lane + choice, lane ^ choice, first | (choice & ~segment)}[mode];
    in_range[lane] = mode == FROM_BELOW ? source >= limit : source <= limit;
    if (!in_range[lane]) source = lane;
    if (!(step.mask >> source & 1)) throw Fault{"divergent warp operation: shuffle from a lane that has exited"};
    results[lane] = values[source];
  });
  step.out(0, results);
  step.out(1, in_range);
}

inline void ballot(Step& step) {
  check_members(step);
  const u32 votes = step.warp.lanes_where(step.sources[0]) & step.mask;
  step.out(0, each_lane<u64>([=] { return votes; }));
}

// As stored: a subnormal has the least exponent, however few bits it uses. Zero's is never the largest.
inline int exponent_of(double value, Format format) {
  return value == 0 || !std::isfinite(value) ? -400 : std::max(std::ilogb(value), format == F16 ? -14 : -126);
}

// A pessimistic tensor core. Products are not normalised. They and the accumulator are aligned to
// the largest exponent among them, and lose whatever lies below `bits`. The sum is truncated too.
inline double truncated_sum(const double* a, const double (*b)[8], int column, int depth, double c, Format format, int bits) {
  int largest = exponent_of(c, F32);
  for (int k = 0; k < depth; k++) {
    largest = std::max(largest, exponent_of(a[k], format) + exponent_of(b[k][column], format));
  }
  const double unit = std::ldexp(1.0, largest - bits);
  double units = std::trunc(c / unit);
  for (int k = 0; k < depth; k++) units += std::trunc(a[k] * b[k][column] / unit);
  const float nearest = units * unit;
  return std::abs(nearest) > std::abs(units * unit) && std::isfinite(nearest) ? std::nextafter(nearest, 0.0f) : nearest;
}

// mma.m16n8k8 and m16n8k16. Lane 4g + q holds pairs of neighbours in a row of A, a column of B, and
// a row of C and D:
//
//     register i of A: row g + 8 (i % 2), k = 8 (i / 2) + 2q and the next
//     register i of B: column g,          k = 8 i + 2q and the next
//     register i of C: row g + 8 (i / 2), column 2q + i % 2
template <int DEPTH>
void multiply_matrices(Step& step) {
  constexpr int FIRST_OF_B = DEPTH / 4, FIRST_OF_C = FIRST_OF_B + DEPTH / 8;
  step.require_whole_warp();
  double a[16][DEPTH], b[DEPTH][8], sums[16][8];
  for (int i = 0; i < FIRST_OF_C; i++) {
    const Bits pairs = step.in(i);
    const Reals low = decode(pairs, step.sources[i], 0), high = decode(pairs, step.sources[i], 1);
    for (int lane = 0; lane < WARP; lane++) {
      const int g = lane / 4, k = 2 * (lane % 4) + 8 * (i < FIRST_OF_B ? i / 2 : i - FIRST_OF_B);
      if (i < FIRST_OF_B) a[g + 8 * (i % 2)][k] = low[lane], a[g + 8 * (i % 2)][k + 1] = high[lane];
      else b[k][g] = low[lane], b[k + 1][g] = high[lane];
    }
  }
  const auto sum_of = [&](int i, int lane) -> double& { return sums[lane / 4 + 8 * (i / 2)][2 * (lane % 4) + i % 2]; };
  for (int i = 0; i < 4; i++) {
    const Reals c = step.real(FIRST_OF_C + i);
    for (int lane = 0; lane < WARP; lane++) sum_of(i, lane) = c[lane];
  }
  for (int row = 0; row < 16; row++) {
    if (const int bits = step.launch.truncate_mma_bits) {
      for (int column = 0; column < 8; column++) {
        sums[row][column] = truncated_sum(a[row], b, column, DEPTH, sums[row][column], step.sources[0].format, bits);
      }
    } else {
      using Row = double __attribute__((vector_size(64), aligned(8)));
      Row products = {};
      for (int k = 0; k < DEPTH; k++) products += a[row][k] * *reinterpret_cast<const Row*>(b[k]);
      *reinterpret_cast<Row*>(sums[row]) += products;
    }
  }
  for (int i = 0; i < 4; i++) {
    Reals d;
    for (int lane = 0; lane < WARP; lane++) d[lane] = sum_of(i, lane);
    step.out(i, encode(d, step.targets[i]));
  }
}

const Operations COLLECTIVE_OPERATIONS = {
    {"shfl", shuffle},
    {"ballot", ballot},
    {"bar.warp", [](Step& step) { check_members(step), step.warp.time++; }},
    {"mma.m16n8k8", multiply_matrices<8>},
    {"mma.m16n8k16", multiply_matrices<16>},
    {"trap", [](Step&) { throw Fault{"the kernel trapped"}; }},
    {"nothing", [](Step&) {}},
};
