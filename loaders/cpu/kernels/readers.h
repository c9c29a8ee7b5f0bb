// The CPU's readers, whose calls quant/decoder.h lists.
//
// A tile has 16 rows, which take PARTS vectors. On a GPU, four threads share each row's columns.
// Here each of the four is a reader of its own, numbered LANE, so that the decoders stay the same.

#include "kernel.h"
#include "words.h"

constexpr int PARTS = TILE_ROWS / LANES;

// An mma16 tile keeps rows g and g + 8 side by side, and vectors keep its order.
INLINE constexpr int row_at(int position) { return position / 2 + position % 2 * 8; }

// Shuffles within each 16 bytes of two vectors, which every instruction set does in one step.
template <int A, int B, int C, int D>
constexpr int within_fours(int lane) {
  constexpr int SOURCES[] = {A, B, C, D};
  return lane / 4 * 4 + SOURCES[lane % 4] % 4 + SOURCES[lane % 4] / 4 * LANES;
}

INLINE Word every_other(Word a, Word b, int odd) {
  return odd ? shuffle<within_fours<1, 3, 5, 7>>(a, b) : shuffle<within_fours<0, 2, 4, 6>>(a, b);
}

INLINE Word pairs_of(Word a, Word b, int second) {
  return second ? shuffle<within_fours<2, 3, 6, 7>>(a, b) : shuffle<within_fours<0, 1, 4, 5>>(a, b);
}

// A vector of 16-byte pieces, the nth of which is at address(n).
template <class Address>
INLINE Word load_pieces(const Address& address) {
#if defined(__AVX512BW__)
  __m512i all = _mm512_castsi128_si512(load<__m128i>(address(0)));
  all = _mm512_inserti32x4(all, load<__m128i>(address(1)), 1);
  all = _mm512_inserti32x4(all, load<__m128i>(address(2)), 2);
  return Word(_mm512_inserti32x4(all, load<__m128i>(address(3)), 3));
#elif defined(__AVX2__)
  return Word(_mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(address(0))), load<__m128i>(address(1)), 1));
#else
  return load<Word>(address(0));
#endif
}

// For each lane, word `index` of the 16 bytes at address(lane). The compiler shares the loads and
// most shuffles among the four words.
template <class Address>
INLINE Word word_of_rows(const Address& address, int index) {
  Word rows[4];
  UNROLL for (int i = 0; i < 4; i++) rows[i] = load_pieces([&](int n) INLINED { return address(4 * n + i); });
  return every_other(pairs_of(rows[0], rows[1], index / 2), pairs_of(rows[2], rows[3], index / 2), index % 2);
}

template <int LANE>
struct QuarterOfRows {
  static constexpr int ROWS = 1, WORDS = 2;
  static constexpr u32 lane = LANE;

  static INLINE u32 own_lane() { return LANE; }
  static INLINE Real scale_in(const Word (&d)[1][1], int) { return Float16::widen(d[0][0], 0); }
  static INLINE Word byte_in(const Word (&bytes)[1][1], int) { return bytes[0][0]; }

  template <int RUN>
  static INLINE int column(int lane, int word) { return RUN == 8 ? 8 * lane + 4 * word : 4 * lane + 16 * word; }
};

// Where one vector of rows has one block: `part` of the tile at `first`. Raw rows are `row_bytes`
// apart, and are not padded, so lanes past `last_row` read that one again.
struct BlockPlace {
  const u8* first;
  int part, last_row;
  i64 row_bytes;
};

struct Mma16 {
  static constexpr int ROWS_SIDE_BY_SIDE = TILE_ROWS;

  template <int LANE>
  struct Quarter {
    template <int BLOCK_BYTES>
    struct Reader : QuarterOfRows<LANE> {
      const u8* tile;
      int part;

      INLINE Reader(const BlockPlace& place) : tile(place.first), part(place.part) {}

      // This vector's share of a span that has `bytes` for each row.
      INLINE const u8* span(int offset, int bytes) const { return tile + TILE_ROWS * offset + LANES * part * bytes; }

      template <int BYTES, int N>
      INLINE void header(int offset, Word (&to)[1][N]) const {
        if constexpr (BYTES == 16) {
          const auto address = [&](int position) INLINED { return span(offset, 8) + 16 * row_at(position); };
          UNROLL for (int i = 0; i < 4; i++) to[0][i] = word_of_rows(address, i);
        } else if constexpr (BYTES == 4) {
          to[0][0] = load<Word>(span(offset, 4));
        } else {
          to[0][0] = BYTES == 2 ? load_widened<u16>(span(offset, 2)) : load_widened<u8>(span(offset, 1));
        }
      }

      // Rows g and g + 8 have 64 bytes: for each lane, two words of the one and two of the other.
      template <int RUN>
      INLINE void strip(int offset, Word (&to)[1][2]) const {
        const u8* first = span(offset, 32) + 16 * LANE;
        const Word even = load_pieces([&](int n) INLINED { return first + 128 * n; });
        const Word odd = load_pieces([&](int n) INLINED { return first + 128 * n + 64; });
        UNROLL for (int word = 0; word < 2; word++) to[0][word] = every_other(even, odd, word);
      }

      // Here they have 32 bytes: for each lane, a word of each.
      INLINE void half_strip(int offset, Word (&to)[1][1]) const {
        const u8* first = span(offset, 16) + LANE / 2 * 16;
        const Word even = load_pieces([&](int n) INLINED { return first + 64 * n; });
        const Word odd = load_pieces([&](int n) INLINED { return first + 64 * n + 32; });
        to[0][0] = pairs_of(even, odd, LANE % 2);
      }
    };
  };
};

struct RawBlocks {
  static constexpr int ROWS_SIDE_BY_SIDE = 1;

  template <int LANE>
  struct Quarter {
    template <int BLOCK_BYTES>
    struct Reader : QuarterOfRows<LANE> {
      using Address = BlockPlace;
      BlockPlace place;

      INLINE Reader(const BlockPlace& place) : place(place) {}
      INLINE void prefetch_blocks(Address (&to)[1]) const { to[0] = place; }

      // Reads 16 bytes around the word, which never reach outside the block.
      static INLINE Word load_word(const Address& at, int offset) {
        int start = offset - offset / 4 % 4 * 4;
        if (start + 16 > BLOCK_BYTES) start -= round_up(start + 16 - BLOCK_BYTES, 4);
        const auto address = [&](int position) INLINED {
          return at.first + min(row_at(LANES * at.part + position), at.last_row) * at.row_bytes + start;
        };
        return word_of_rows(address, (offset - start) / 4);
      }

      // Words are counted from the block's end, so that only its first bytes need a word of their own.
      static INLINE Word load_from(const Address& at, int offset) {
        const int start = max(0, offset - (offset - BLOCK_BYTES % 4 + 4) % 4);
        return load_word(at, start) >> 8 * (offset - start);
      }

      static INLINE Word load_half(const Address& at, int offset) { return load_from(at, offset) & 0xffff; }
      static INLINE Word load_byte(const Address& at, int offset) { return load_from(at, offset) & 0xff; }

      template <int BYTES, int N>
      INLINE void header(int offset, Word (&to)[1][N]) const {
        if constexpr (BYTES < 4) {
          to[0][0] = BYTES == 2 ? load_half(place, offset) : load_byte(place, offset);
        } else {
          UNROLL for (int i = 0; i < N; i++) to[0][i] = load_word(place, offset + 4 * i);
        }
      }

      template <int RUN>
      INLINE void strip(int offset, Word (&to)[1][2]) const {
        UNROLL for (int word = 0; word < 2; word++) {
          to[0][word] = load_word(place, offset + this->template column<RUN>(LANE, word));
        }
      }

      INLINE void half_strip(int offset, Word (&to)[1][1]) const { to[0][0] = load_word(place, offset + 4 * LANE); }
    };
  };
};
