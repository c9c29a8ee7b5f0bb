// A decoder says what the bytes of one quantization type mean, on the GPU and on the CPU alike:
//
//   weight = scale(row, group) * (code - ZERO) - minimum(row, group)
//
// codes(row, strip, word) gives four codes of BITS bits, a byte each, from a strip of 32 columns.
// A scale covers GROUP columns. A block of several groups also gives a scale's two parts,
// factor(row) * multiplier(row, group). A min's parts are dmin(row) and a byte, of MIN_BITS bits,
// among four_mins(row, group).
//
// A decoder computes with the types Word and Real, which each processor defines with a few
// operations: 32 bits and a float in gpu/kernels/words.cu, and vectors of those, with one element
// for each row, in cpu/kernels/words.h.
//
// It gets its bytes from a reader, which knows one layout and fetches one lane's share of a tile.
// The decoder asks for spans by their offset in a raw block. A packed tile keeps the spans in that
// order, each as many times larger as the tile has rows.
//
//   header<BYTES>   bytes that the whole row shares
//   scale_in        the float16 of one row, from what header<2> has read
//   byte_in         the byte of one row, from what header<1> has read
//   strip<RUN>      32 bytes, one for each of 32 columns; a lane takes WORDS words of them
//   half_strip      16 bytes; a lane takes one word
//   own_lane        the lane's number, from which column<RUN> gives the columns of its words
//
// A reader of raw blocks also has load_byte, load_half and load_word, for any offset.

template <class Block>
DEVICE constexpr int group_of(int strip, int word) {
  return Block::GROUP == 32 ? strip : 2 * strip + word / (Block::Reader::WORDS / 2);
}

// The base of a decoder whose scales have bits below float16's last place.
struct FineScales {};

[[maybe_unused]] constexpr u32 LOW_NIBBLES = 0x0f0f0f0f;

// Moves bit `from` to bit `to`, and the other bits with it.
DEVICE Word move_bit(Word word, int from, int to) {
  return from > to ? word >> (from - to) : word << (to - from);
}

// One of four 6-bit numbers, a byte each, less 32. The sum has no carries, and gives signed bytes.
DEVICE Real less_32(Word four, int index) { return signed_byte((four + 0x60606060) ^ 0x80808080, index); }
