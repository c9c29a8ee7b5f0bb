// A step's batch and its activations, as the engine's operators read them.

#include "numbers.h"
#include "threads.h"

// Mirrors a row of Batch.records in operators/batch.py.
struct Token {
  i64 position;
  u8* const* full_pages;
  u8* const* sliding_pages;
  float* states;
};

// Mirrors Batch in operator_structs.py. The tokens of a sequence are together, and their positions ascend.
struct Batch {
  const Token* tokens;
  i64 size;

  // Where the tokens of the sequence that starts at `first` end.
  i64 end_of_sequence(i64 first) const {
    i64 end = first + 1;
    while (end < size && tokens[end].full_pages == tokens[first].full_pages) end++;
    return end;
  }
};

// Mirrors View in operator_structs.py: activations that are shaped [token, head, size]. `data` may be null.
struct View {
  float* data;
  i64 heads, size;
  i64 token_stride, head_stride;

  float* at(i64 token, i64 head = 0) const { return data + token * token_stride + head * head_stride; }
};

// Mirrors Norm in operator_structs.py: an RMSNorm, or with a bias a LayerNorm. `weights` is null for none.
struct Norm {
  const float *weights, *bias;
  double epsilon;
};
