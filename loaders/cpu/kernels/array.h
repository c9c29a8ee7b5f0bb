// Working memory of one kernel call.

#include "vectors.h"

template <class T>
class Array {
  // What one token needs mostly fits here. The heap would cost a small matmul several microseconds.
  alignas(64) u8 nearby[16 << 10];
  void* memory = nearby;

 public:
  // False if memory ran out. The items are not initialized.
  bool allocate(i64 count) {
    if (count * sizeof(T) > sizeof nearby) memory = allocate_aligned(count * sizeof(T));
    return memory != nullptr;
  }

  ~Array() {
    if (memory != nearby) free_aligned(memory);
  }

  T& operator[](i64 index) const { return static_cast<T*>(memory)[index]; }
};
