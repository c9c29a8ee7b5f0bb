// Reading a mapped page that its file no longer has, or that its disk cannot give, would end the
// process. This handler lets the reader go on, with zeros, and leaves a flag for file_watch.py, which
// throws the result away. The exports' callers hold Python's GIL.

#include "system.h"

enum State { INTACT, BEING_REPLACED, REPLACED, LOST };

// None is ever freed, so the handler walks the list without a lock.
struct Mapping {
  char* start;
  size_t bytes;
  int state;
  Mapping* next;
};

static Mapping* mappings;

// The first thread to fault replaces the mapping, and the others try again until it has. A mapping that
// is intact is never unmapped, so such a fault is not ours.
static bool repair(const char* address, bool is_unmapped) {
  for (Mapping* mapping = __atomic_load_n(&mappings, __ATOMIC_SEQ_CST); mapping; mapping = mapping->next) {
    const size_t bytes = __atomic_load_n(&mapping->bytes, __ATOMIC_SEQ_CST);
    if (address < mapping->start || address >= mapping->start + bytes) continue;
    if (is_unmapped && __atomic_load_n(&mapping->state, __ATOMIC_SEQ_CST) == INTACT) return false;
    int state = INTACT;
    if (__atomic_compare_exchange_n(&mapping->state, &state, BEING_REPLACED, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
      state = replace_with_zeros(mapping->start, bytes) ? REPLACED : LOST;
      __atomic_store_n(&mapping->state, state, __ATOMIC_SEQ_CST);
    }
    return state != LOST;
  }
  return false;
}

EXPORT Mapping* add_mapping(char* start, size_t bytes) {
  Mapping* mapping = static_cast<Mapping*>(allocate_aligned(sizeof(Mapping)));
  if (!mapping) return nullptr;
  *mapping = {start, bytes, INTACT, mappings};
  __atomic_store_n(&mappings, mapping, __ATOMIC_SEQ_CST);
  FaultHandler<repair>::install();
  return mapping;
}

EXPORT void remove_mapping(Mapping* mapping) { __atomic_store_n(&mapping->bytes, 0, __ATOMIC_SEQ_CST); }

// Asked before each use of the mapping, so it also restores the handler if another has displaced it.
EXPORT int has_faulted(const Mapping* mapping) {
  FaultHandler<repair>::install();
  return __atomic_load_n(&mapping->state, __ATOMIC_SEQ_CST) != INTACT;
}
