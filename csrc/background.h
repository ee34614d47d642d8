// Our threads, and waiting for them by the steady clock: the wall clock may be set back.
#pragma once

#include <pthread.h>

#include <chrono>
#include <functional>
#include <mutex>

namespace gpuprobe {

// It is detached, and the program's signals never land on it.
void start_thread(const char* name, std::function<void()> body);

// Check `owns_lock`.
std::unique_lock<std::mutex> lock_within(std::mutex& mutex, std::chrono::milliseconds patience);

// std::condition_variable waits by the steady clock only with glibc 2.30 and later.
class Condition {
 public:
  Condition();
  ~Condition() { pthread_cond_destroy(&condition_); }

  void notify() { pthread_cond_broadcast(&condition_); }
  // Returns whether it holds.
  bool wait(std::unique_lock<std::mutex>& lock, std::chrono::milliseconds patience,
            const std::function<bool()>& holds);

 private:
  pthread_cond_t condition_;
};

}  // namespace gpuprobe
