// Runs a recorded list of kernel calls, with no Python between them.

#include "vectors.h"

// Mirrors Launch in structs.py. A kernel gives 0 if it ran out of memory.
struct Launch {
  int (*kernel)(const void* task);
  const void* task;
};

// Mirrors Replay in structs.py.
struct Replay {
  const Launch* launches;
  i64 count;
};

EXPORT int replay(const Replay& list) {
  for (i64 index = 0; index < list.count; index++) {
    if (!list.launches[index].kernel(list.launches[index].task)) return false;
  }
  return true;
}
