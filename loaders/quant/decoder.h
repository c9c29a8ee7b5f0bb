// A decoder describes how to dequantize one GGUF type. The GPU and the CPU compile the same ones:
//
//   weight = scale(row, group) * (code - ZERO) - minimum(row, group)
//
// A code is a quantized value of BITS bits, a strip is 32 columns, and a group is the GROUP columns
// that share a scale. codes(row, strip, word) returns four codes, one in each byte. A block of
// several groups also gives the scale as factor(row) * multiplier(row, group): the super-block's
// scale (d) times the group's, which is an integer in blocks of 128 columns or more. Likewise, the
// min is dmin(row) times a MIN_BITS-bit value, which is one of the bytes of four_mins(row, group).
//
// A decoder computes with the types Word, Ints and Real, which each backend defines along with a few
// operations. They are an unsigned and a signed 32-bit integer and a float in gpu/kernels/words.cu,
// and vectors of those, with one element for each row, in cpu/kernels/words.h.
//
// It gets its bytes from a reader, which knows one layout and loads one lane's share of a tile (one
// block from each of several rows). The decoder asks for a span of bytes by its offset in the raw
// GGUF block. A packed tile keeps the spans in that order, each holding the bytes of all its rows.
//
//   header<BYTES>   loads bytes that all lanes of a row need, such as scales
//   scale_in        extracts one row's float16 from what header<2> loaded
//   byte_in         extracts one row's byte from what header<1> loaded
//   strip<RUN>      loads 32 bytes, one for each of 32 columns; a lane gets WORDS words of them
//   half_strip      loads 16 bytes; a lane gets one word
//   own_lane        the lane's number, from which column<RUN> gives the columns of its words
//
// RUN is the number of consecutive columns that a lane takes. A reader of raw blocks also has
// load_byte, load_half and load_word, for any offset, and load_entry, which looks a byte up in a table.

template <class Block>
DEVICE constexpr int group_of(int strip, int word) {
  return Block::GROUP == 32 ? strip : 2 * strip + word / (Block::Reader::WORDS / 2);
}

// A base class that marks decoders whose scales are too fine-grained for float16 arithmetic.
struct FineScales {};

[[maybe_unused]] constexpr u32 LOW_NIBBLES = 0x0f0f0f0f;

// Shifts the word so that bit `from` lands on bit `to`.
DEVICE Word move_bit(Word word, int from, int to) {
  return from > to ? word >> (from - to) : word << (to - from);
}

// Returns byte `index` minus 32, where each byte holds a 6-bit number. The addition never carries
// between bytes, and the xor makes them signed.
DEVICE Ints less_32(Word four, int index) { return signed_byte((four + 0x60606060) ^ 0x80808080, index); }
