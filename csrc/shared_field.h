// Atomic access to the plain fields of records, which other threads and processes read and update.
#pragma once

#include <cstdint>

namespace gpuprobe {

template <class T, class U>
void add_to(T& field, U amount) {
  if (amount) __atomic_fetch_add(&field, T(amount), __ATOMIC_RELAXED);
}

// Counts one in `first`, and perhaps in the field after it, for the price of one atomic addition.
inline void add_to_pair(uint32_t& first, bool second_too) {
  typedef uint64_t __attribute__((may_alias)) Pair;
  __atomic_fetch_add(reinterpret_cast<Pair*>(&first), uint64_t(second_too) << 32 | 1,
                     __ATOMIC_RELAXED);
}

template <class T>
T peek(const T& field) {
  return __atomic_load_n(&field, __ATOMIC_RELAXED);
}

template <class T>
void publish(T& field, T value) {
  __atomic_store(&field, &value, __ATOMIC_RELEASE);
}

inline void raise_to(uint32_t& field, uint32_t value) {
  uint32_t seen = peek(field);
  while (seen < value && !__atomic_compare_exchange_n(&field, &seen, value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
}

}  // namespace gpuprobe
