// Atomic access to the plain fields of records, which other threads read and update.
#pragma once

#include <cstddef>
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

template <class Record>
void peek_words(const Record& shared, Record& copy) {
  typedef uint64_t __attribute__((may_alias)) Word;
  for (size_t index = 0; index < sizeof(Record) / 8; ++index) {
    reinterpret_cast<Word*>(&copy)[index] = peek(reinterpret_cast<const Word*>(&shared)[index]);
  }
}

template <class T>
void publish(T& field, T value) {
  __atomic_store(&field, &value, __ATOMIC_RELEASE);
}

}  // namespace gpuprobe
