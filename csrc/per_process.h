#pragma once

#include <pthread.h>
#include <sched.h>

#include <atomic>

namespace gpuprobe {

// One lazily made T for each process. It is never destroyed, because CUPTI's threads call back
// during exit. A forked child makes its own: the parent's files and locks are not the child's.
template <class T>
class PerProcess {
 public:
  static T& get() {
    T* found = existing();
    return found ? *found : create();
  }

  static T* existing() { return instance_.load(std::memory_order_acquire); }

 private:
  static T& create() {
    // Not a mutex: the child of a fork must be able to reset it whichever thread held it.
    while (creating_.exchange(true)) sched_yield();
    struct Release {
      ~Release() { creating_ = false; }
    } release;
    if (!fork_handler_set_) fork_handler_set_ = pthread_atfork(nullptr, nullptr, forget) == 0;
    if (!existing()) instance_.store(new T, std::memory_order_release);
    return *existing();
  }

  static void forget() {
    instance_ = nullptr;
    creating_ = false;
  }

  static inline std::atomic<T*> instance_{nullptr};
  static inline std::atomic<bool> creating_{false};
  static inline bool fork_handler_set_ = false;
};

}  // namespace gpuprobe
