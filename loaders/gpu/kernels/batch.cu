// A step's tokens, and the pages of their sequences' KV caches. All are read from the device, so one
// CUDA graph works at every position, for every sequence, and however the caches grow.

constexpr int PAGE_TOKENS = 128;

// Mirrors a row of `Batch.records` in operators/batch.py.
struct Token {
  i64 position;
  u8 *const *full_pages, *const *sliding_pages;
  float* states;
};

// Mirrors BATCH in operator_structs.py. A sequence's tokens are consecutive, and are called a run.
struct Batch {
  const Token* tokens;
  int size;

  DEVICE bool share_sequence(int first, int second) const {
    return tokens[first].full_pages == tokens[second].full_pages;
  }

  // The first token after the run that has this one.
  DEVICE int end_of_run(int token) const {
    int inside = token, outside = size;
    while (outside - inside > 1) {
      const int middle = (inside + outside) / 2;
      if (share_sequence(token, middle)) {
        inside = middle;
      } else {
        outside = middle;
      }
    }
    return outside;
  }
};

// Mirrors KV_LAYER. In each page the layer has [KV head][position][key, then value], and the key and
// the value are each padded with zeros to a multiple of 16 numbers.
struct KvLayer {
  i64 offset;
  int heads;
  int window;  // 0 for full attention.
  int entry_bytes, value_offset;
  Dtype dtype;

  DEVICE u8* entry(const Token& token, int head, u32 position) const {
    u8* page = (window ? token.sliding_pages : token.full_pages)[position / PAGE_TOKENS];
    return page + offset + (head * PAGE_TOKENS + position % PAGE_TOKENS) * entry_bytes;
  }

  // The first position that this one attends to.
  DEVICE int first_seen(int position) const { return window ? max(position + 1 - window, 0) : 0; }
};
