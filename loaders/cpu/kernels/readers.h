// The CPU's readers, whose calls quant/decoder.h lists.
//
// A tile has 16 rows, which take PARTS vectors. On a GPU, four threads share each row's columns.
// Here each of the four is a reader of its own, numbered LANE, so that the decoders stay the same.

#include "grids.h"
#include "kernel.h"

constexpr int PARTS = TILE_ROWS / LANES;

// An mma16 tile keeps rows g and g + 8 side by side, and vectors keep its order.
INLINE constexpr int row_at(int position) { return position / 2 + position % 2 * 8; }
INLINE constexpr int position_of(int row) { return row % 8 * 2 + row / 8; }

INLINE Word pairs_of(Word a, Word b, int second) {
  return second ? shuffle<within_fours<2, 3, 6, 7>>(a, b) : shuffle<within_fours<0, 1, 4, 5>>(a, b);
}

// A vector of 16-byte pieces: as many of these four as fit.
INLINE Word load_pieces(const u8* first, const u8* second, const u8* third, const u8* fourth) {
  const u8* const pieces[] = {first, second, third, fourth};
  return join_pieces([&](int index) INLINED { return load<Vector<i64, 2>>(pieces[index]); });
}

INLINE Word load_pieces(const u8* first, int stride) {
  return load_pieces(first, first + stride, first + 2 * stride, first + 3 * stride);
}

// Of two vectors' eight pieces, the even ones or the odd ones.
template <int ODD>
constexpr int every_other_piece(int lane) { return (lane / 4 * 2 + ODD) * 4 + lane % 4; }

// Piece number PIECE of each 64 bytes. AVX-512 loads those whole, and the compiler does that once for
// all four pieces.
template <int PIECE>
INLINE Word load_piece_of_each(const u8* first, int stride) {
  if constexpr (LANES == 16) {
    const auto from_two = [&](const u8* at) INLINED {
      return shuffle<every_other_piece<PIECE % 2>>(load<Word>(at), load<Word>(at + stride));
    };
    return shuffle<every_other_piece<PIECE / 2>>(from_two(first), from_two(first + 2 * stride));
  } else {
    return load_pieces(first + 16 * PIECE, stride);
  }
}

// Vector i has 16 bytes of the rows in lanes i, i + 4 and so on. Gives each lane its row's four words.
INLINE void transpose(Word a, Word b, Word c, Word d, Word* words) {
  for_constants<4>([&](auto i) INLINED {
    words[i] = every_other(pairs_of(a, b, i / 2), pairs_of(c, d, i / 2), i % 2);
  });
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
  i64 part;
  int last_row;
  i64 row_bytes;

  // The same, for loads that are to stay after this point.
  INLINE BlockPlace anew() const {
    BlockPlace copy = *this;
    hide_from_compiler(copy.first);
    return copy;
  }
};

// A layout has a Source, which is made once for a block, and a Reader over it for each LANE.
struct Mma16 {
  static constexpr int ROWS_SIDE_BY_SIDE = TILE_ROWS;

  template <int BLOCK_BYTES>
  using Source = BlockPlace;

  template <int LANE>
  struct Quarter {
    template <int BLOCK_BYTES>
    struct Reader : QuarterOfRows<LANE> {
      const u8* tile;
      i64 part;

      INLINE Reader(const BlockPlace& place) : tile(place.first), part(place.part) {}

      // This vector's share of a span that has `bytes` for each row.
      INLINE const u8* span(int offset, int bytes) const { return tile + TILE_ROWS * offset + LANES * part * bytes; }

      template <int BYTES, int N>
      INLINE void header(int offset, Word (&to)[1][N]) const {
        if constexpr (BYTES == 16) {
          const auto rows = [&](int lane) INLINED { return load_pieces(span(offset, 8) + 16 * row_at(lane), 32); };
          transpose(rows(0), rows(1), rows(2), rows(3), to[0]);
        } else if constexpr (BYTES == 4) {
          to[0][0] = load<Word>(span(offset, 4));
        } else {
          to[0][0] = BYTES == 2 ? load_widened<u16>(span(offset, 2)) : load_widened<u8>(span(offset, 1));
        }
      }

      // Rows g and g + 8 have 64 bytes: for each lane, two words of the one and two of the other.
      template <int RUN>
      INLINE void strip(int offset, Word (&to)[1][2]) const {
        const Word even = load_piece_of_each<LANE>(span(offset, 32), 128);
        const Word odd = load_piece_of_each<LANE>(span(offset, 32) + 64, 128);
        to[0][0] = every_other(even, odd, 0), to[0][1] = every_other(even, odd, 1);
      }

      // Here they have 32 bytes: for each lane, a word of each.
      INLINE void half_strip(int offset, Word (&to)[1][1]) const {
        const Word even = load_piece_of_each<LANE / 2>(span(offset, 16), 64);
        const Word odd = load_piece_of_each<LANE / 2 + 2>(span(offset, 16), 64);
        to[0][0] = pairs_of(even, odd, LANE % 2);
      }
    };
  };
};

struct RawBlocks {
  static constexpr int ROWS_SIDE_BY_SIDE = 1;

  // The rows' blocks, transposed. A block's words may be aligned with its start or with its end, so
  // both are offered, and the compiler drops those that the decoder does not use.
  template <int BLOCK_BYTES>
  struct Source {
    static constexpr int WORDS = BLOCK_BYTES / 4, ODD_BYTES = BLOCK_BYTES % 4;
    Word from_start[WORDS];
    union {
      Word from_end[WORDS];
      u16 halves_from_end[WORDS][2 * LANES];
    };

    INLINE Source(const BlockPlace& place) {
      const u8* rows[16] = {};
      UNROLL for (int lane = 0; lane < LANES; lane++) {
        rows[lane] = place.first + min(row_at(LANES * place.part + lane), place.last_row) * place.row_bytes;
      }
      const auto read = [&](int at, Word* to) INLINED {
        const auto some = [&](int i) INLINED {
          return load_pieces(rows[i] + at, rows[4 + i] + at, rows[8 + i] + at, rows[12 + i] + at);
        };
        transpose(some(0), some(1), some(2), some(3), to);
      };
      for_constants<ceil_div(WORDS, 4)>([&](auto four) INLINED {
        const int word = min(4 * four, WORDS - 4);
        read(4 * word, from_start + word);
        if constexpr (ODD_BYTES) read(4 * word + ODD_BYTES, from_end + word);
      });
    }

    INLINE const Source& anew() const { return *this; }
    INLINE Word word_at(u32 offset) const { return offset % 4 ? from_end[offset / 4] : from_start[offset / 4]; }

    // One lane's two bytes at offset + 2 * pair, where `offset` starts a word of `from_end`.
    INLINE u16 pair_at(u32 offset, i64 pair, int lane) const {
      static_assert(ODD_BYTES);
      return halves_from_end[(offset - ODD_BYTES) / 4 + pair / 2][2 * lane + pair % 2];
    }

    // The bytes from `offset` to the end of their word.
    INLINE Word bytes_at(u32 offset) const {
      if (offset < ODD_BYTES) return from_start[0] >> 8 * offset;
      return (ODD_BYTES ? from_end : from_start)[(offset - ODD_BYTES) / 4] >> 8 * ((offset - ODD_BYTES) % 4);
    }
  };

  template <int LANE>
  struct Quarter {
    template <int BLOCK_BYTES>
    struct Reader : QuarterOfRows<LANE> {
      using Address = const Source<BLOCK_BYTES>*;
      Address source;

      INLINE Reader(const Source<BLOCK_BYTES>& source) : source(&source) {}
      INLINE void prefetch_blocks(Address (&to)[1]) const { to[0] = source; }

      static INLINE Word load_word(Address at, int offset) { return at->word_at(offset); }
      static INLINE Word load_half(Address at, int offset) { return at->bytes_at(offset) & 0xffff; }
      static INLINE Word load_byte(Address at, int offset) { return at->bytes_at(offset) & 0xff; }

      template <const auto& VALUES>
      static INLINE Word load_entry(Address at, int offset, int pair, int byte) {
        if constexpr (Grid<VALUES, 4>::IS_PERMUTED) {
          const Word pairs = select_bytes(at->word_at(offset + pair / 2 * 4), pair % 2 ? 0x80038002 : 0x80018000);
          return PermutedGrid<VALUES, 4>::look_up(pairs, byte, 0);
        } else {
          // Loads set the pace here, so each fetches two indices. The compiler does it once for both.
          return LoadedGrid<VALUES, 4>::entries_of_four([&](int lane) INLINED {
            u32 indices = at->pair_at(offset, pair, lane);
            asm("" : "+r"(indices));  // Or the compiler loads each byte by itself.
            return byte ? indices >> 8 : indices & 0xff;
          });
        }
      }

      template <int BYTES, int N>
      INLINE void header(int offset, Word (&to)[1][N]) const {
        if constexpr (BYTES < 4) {
          to[0][0] = BYTES == 2 ? load_half(source, offset) : load_byte(source, offset);
        } else {
          for_constants<N>([&](auto i) INLINED { to[0][i] = load_word(source, offset + 4 * i); });
        }
      }

      template <int RUN>
      INLINE void strip(int offset, Word (&to)[1][2]) const {
        to[0][0] = load_word(source, offset + this->template column<RUN>(LANE, 0));
        to[0][1] = load_word(source, offset + this->template column<RUN>(LANE, 1));
      }

      INLINE void half_strip(int offset, Word (&to)[1][1]) const { to[0][0] = load_word(source, offset + 4 * LANE); }
    };
  };
};
