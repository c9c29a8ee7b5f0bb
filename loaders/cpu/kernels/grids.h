// How a CPU looks up the IQ1, IQ2 and IQ3 types' indices, one for each lane of a Word, in their
// codebooks (ggml's "grids"). An entry has COLS values, 4 or 8, and a lookup gives 4 of them.

#include "tables.h"

// Loads an entry at a time. A gather instruction is slower than that on AMD's CPUs, and on many of
// Intel's.
template <const auto& VALUES, int COLS>
class LoadedGrid {
  // One instruction moves two lanes to an ordinary register.
  static INLINE i64 lane_of(Word word, int lane) {
    return u32(Vector<unsigned long long, LANES / 2>(word)[lane / 2] >> lane % 2 * 32);
  }

 public:
  template <class IndexOf>
  static INLINE Word entries_of_four(const IndexOf& index_of_lane) {
    return join_pieces([&](int piece) INLINED {
      Vector<u32, 4> words{load<u32>(VALUES + 4ll * index_of_lane(4 * piece))};
      UNROLL for (int i = 1; i < 4; i++) {
#if defined(__AVX2__)
        asm("" : "+v"(words));  // Or the compiler loads into more registers, and shuffles them.
#endif
        words[i] = load<u32>(VALUES + 4ll * index_of_lane(4 * piece + i));
      }
      return words;
    });
  }

  // The compiler reads an entry of 8 once for both halves.
  static INLINE Word look_up(Word index, int half) {
    if constexpr (COLS == 4) return entries_of_four([&](int lane) INLINED { return lane_of(index, lane); });
    const auto entries = [&](int second) INLINED {
      return join_pieces([&](int piece) INLINED {
        const int lane = 4 * piece + 2 * second;
        const auto entry_of = [&](int own) INLINED { return load<i64>(VALUES + 8 * lane_of(index, own)); };
        return Vector<i64, 2>{entry_of(lane), entry_of(lane + 1)};
      });
    };
    return every_other(entries(0), entries(1), half);
  }
};

// Each 16 bits of `places` name 16 bits of `a` followed by `b`. Only AVX-512 has this.
#if defined(__AVX512BW__)
constexpr bool CAN_PERMUTE_SHORTS = true;
INLINE Word permute_shorts(Word a, Word b, Word places) {
  return Word(_mm512_permutex2var_epi16(Native(a), Native(places), Native(b)));
}
#else
constexpr bool CAN_PERMUTE_SHORTS = false;
Word permute_shorts(Word a, Word b, Word places);
#endif

// A codebook has so few distinct values that an entry fits in 16 bits, with a nibble for each of four
// values. In an entry of 8, the two halves share the nibbles. One permutation then looks 32 indices up
// in 64 entries.
template <const auto& VALUES, int COLS>
class PermutedGrid {
  static constexpr int ENTRIES = sizeof VALUES / COLS, BITS = 16 / COLS;

  struct Table {
    alignas(64) u16 entries[ENTRIES] = {};
    i8 distinct[1 << BITS] = {};

    constexpr Table() {
      int count = 0;
      for (int i = 0; i < ENTRIES * COLS; i++) {
        int number = 0;
        while (number < count && distinct[number] != VALUES[i]) number++;
        if (number == count) distinct[count++] = VALUES[i];
        // Values 0 and 1 get the low nibbles of the two bytes, and 2 and 3 the high ones.
        entries[i / COLS] |= number << (i % 2 * 8 + i / 2 % 2 * 4 + i % COLS / 4 * BITS);
      }
    }
  };
  static constexpr Table TABLE{};

  // What the nibbles from `first` to `first + 3` stand for in one half of an entry.
  static constexpr u32 four_values(int first, int half) {
    u32 values = 0;
    for (int i = 0; i < 4; i++) {
      const int number = ((first + i) >> BITS * half) % (1 << BITS);
      values |= u32(u8(TABLE.distinct[number])) << 8 * i;
    }
    return values;
  }

  template <int HALF>
  static INLINE Word values_of(Word nibbles) {
    return look_up_nibbles<four_values(0, HALF), four_values(4, HALF), four_values(8, HALF), four_values(12, HALF)>(
        nibbles, false);
  }

  template <int COUNT>
  static INLINE Word search(const u16* entries, Word indices) {
    if constexpr (COUNT == 64) {
      return permute_shorts(load<Word>(entries), load<Word>(entries + 32), indices);
    } else {
      const Shorts low = Shorts(search<COUNT / 2>(entries, indices));
      const Shorts high = Shorts(search<COUNT / 2>(entries + COUNT / 2, indices));
      return Word((Shorts(indices) & short(COUNT / 2)) == 0 ? low : high);
    }
  }

 public:
  // Each lane of `pairs` has two 16-bit indices. The compiler searches once for both.
  static INLINE Word look_up(Word pairs, int in_pair, int half) {
    const Word entries = search<ENTRIES>(TABLE.entries, pairs);
    Word places{};
    UNROLL for (int lane = 0; lane < LANES; lane++) places[lane] = (2 * lane + in_pair) * 0x10001 + (32 << 16);
    const Word nibbles = permute_shorts(entries, entries >> 4, places);
    return half ? values_of<COLS / 8>(nibbles) : values_of<0>(nibbles);
  }
};

template <const auto& VALUES, int COLS>
struct Grid {
  // Permuting takes time in proportion to the codebook's size.
  static constexpr bool IS_PERMUTED = CAN_PERMUTE_SHORTS && sizeof VALUES / COLS <= 1024;

  // `index_of(entry)` is the index of one of a strip's entries.
  template <int RUN, class IndexOf>
  static INLINE Word look_up(const IndexOf& index_of, u32 entry, int half) {
    if constexpr (IS_PERMUTED) {
      return PermutedGrid<VALUES, COLS>::look_up(index_of(entry & ~1) | index_of(entry | 1) << 16, entry % 2, half);
    } else {
      return LoadedGrid<VALUES, COLS>::look_up(index_of(entry), half);
    }
  }
};
