// Reading a mapped page that its file no longer has raises SIGBUS. This handler lets the reader go
// on, with zeros, and leaves a flag for file_watch.py, which throws the result away.

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

// None is ever freed, so the handler walks the list without a lock.
struct Mapping {
  char* start;
  size_t bytes;
  int has_faulted;
  Mapping* next;
};

static Mapping* mappings;
static struct sigaction earlier;

static bool replace_with_zeros(const char* address) {
  for (Mapping* mapping = __atomic_load_n(&mappings, __ATOMIC_SEQ_CST); mapping; mapping = mapping->next) {
    const size_t bytes = __atomic_load_n(&mapping->bytes, __ATOMIC_SEQ_CST);
    if (address < mapping->start || address >= mapping->start + bytes) continue;
    __atomic_store_n(&mapping->has_faulted, 1, __ATOMIC_SEQ_CST);
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
    return mmap(mapping->start, bytes, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED;
  }
  return false;
}

static void on_sigbus(int, siginfo_t* info, void*) {
  const bool is_fault = info->si_code > 0;
  if (is_fault && replace_with_zeros(static_cast<char*>(info->si_addr))) return;
  // The earlier handler gets the signal when the instruction faults again. It may hand the signal
  // back, as Python's faulthandler does, and then the default action follows.
  const struct sigaction next = earlier;
  earlier = {};
  sigaction(SIGBUS, &next, nullptr);
  if (!is_fault) raise(SIGBUS);
}

// Its callers hold Python's GIL, as do those of add_mapping.
static void install_handler() {
  struct sigaction current;
  sigaction(SIGBUS, nullptr, &current);
  if (current.sa_sigaction == on_sigbus) return;
  struct sigaction own = {};
  own.sa_sigaction = on_sigbus;
  own.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &own, &earlier);
}

EXPORT Mapping* add_mapping(char* start, size_t bytes) {
  Mapping* mapping = static_cast<Mapping*>(malloc(sizeof(Mapping)));
  if (!mapping) return nullptr;
  *mapping = {start, bytes, 0, mappings};
  __atomic_store_n(&mappings, mapping, __ATOMIC_SEQ_CST);
  install_handler();
  return mapping;
}

EXPORT void remove_mapping(Mapping* mapping) { __atomic_store_n(&mapping->bytes, 0, __ATOMIC_SEQ_CST); }

// Asked before each use of the mapping, so it also takes SIGBUS back from any later handler.
EXPORT int has_faulted(const Mapping* mapping) {
  install_handler();
  return __atomic_load_n(&mapping->has_faulted, __ATOMIC_SEQ_CST);
}
