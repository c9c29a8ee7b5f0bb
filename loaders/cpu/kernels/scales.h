// Looks for scales that are not finite. In NumPy that takes longer than the checksums do.

#include "system.h"

using u8 = unsigned char;
using i64 = long long;

constexpr int STEP = 16;
typedef u8 Bytes __attribute__((vector_size(STEP), aligned(1), may_alias));

// The largest `byte & mask` in `count` blocks or tiles of `width` bytes, which is at least STEP.
// `masks` has a mask for each of those bytes, and not all are zero.
EXPORT int largest_masked_byte(const u8* tiles, i64 count, i64 width, const u8* masks) {
  i64 first = 0, end = width;
  while (!masks[first]) first++;
  while (!masks[end - 1]) end--;
  Bytes largest = {};
  for (const u8* tile = tiles; tile < tiles + count * width; tile += width) {
    for (i64 place = first; place < end; place += STEP) {
      const i64 start = place + STEP <= width ? place : width - STEP;
      const Bytes masked = *reinterpret_cast<const Bytes*>(tile + start) & *reinterpret_cast<const Bytes*>(masks + start);
      largest = masked > largest ? masked : largest;
    }
  }
  int result = 0;
  for (int lane = 0; lane < STEP; lane++) result = largest[lane] > result ? largest[lane] : result;
  return result;
}
