// Working memory of one kernel call.

#include <stdlib.h>

#include "vectors.h"

template <class T>
class Array {
  void* memory = nullptr;

 public:
  // False if memory ran out. The items are not initialized.
  bool allocate(i64 count) { return posix_memalign(&memory, 64, max(count, 1ll) * sizeof(T)) == 0; }
  ~Array() { free(memory); }
  T& operator[](i64 index) const { return static_cast<T*>(memory)[index]; }
};
