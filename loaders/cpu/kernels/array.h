// Working memory of one kernel call.

#include "vectors.h"

template <class T>
class Array {
  void* memory = nullptr;

 public:
  // False if memory ran out. The items are not initialized.
  bool allocate(i64 count) {
    memory = allocate_aligned(max(count, 1ll) * sizeof(T));
    return memory != nullptr;
  }
  ~Array() { free_aligned(memory); }
  T& operator[](i64 index) const { return static_cast<T*>(memory)[index]; }
};
