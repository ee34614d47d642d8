#include "background.h"

#include <signal.h>

#include <ctime>
#include <thread>

namespace gpuprobe {

void start_thread(const char* name, std::function<void()> body) {
  // The thread inherits this mask.
  struct BlockSignals {
    BlockSignals() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &previous);
    }
    ~BlockSignals() { pthread_sigmask(SIG_SETMASK, &previous, nullptr); }
    sigset_t previous;
  } blocked;
  std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  }).detach();
}

std::unique_lock<std::mutex> lock_within(std::mutex& mutex, std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  std::unique_lock lock(mutex, std::defer_lock);
  while (!lock.try_lock() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return lock;
}

Condition::Condition() {
  pthread_condattr_t attributes;
  pthread_condattr_init(&attributes);
  pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
  pthread_cond_init(&condition_, &attributes);
  pthread_condattr_destroy(&attributes);
}

bool Condition::wait(std::unique_lock<std::mutex>& lock, std::chrono::milliseconds patience,
                     const std::function<bool()>& holds) {
  timespec deadline{};
  clock_gettime(CLOCK_MONOTONIC, &deadline);
  const int64_t ns = deadline.tv_nsec + std::chrono::nanoseconds(patience).count();
  deadline.tv_sec += ns / 1'000'000'000;
  deadline.tv_nsec = ns % 1'000'000'000;
  while (!holds()) {
    if (pthread_cond_timedwait(&condition_, lock.mutex()->native_handle(), &deadline)) break;
  }
  return holds();
}

}  // namespace gpuprobe
