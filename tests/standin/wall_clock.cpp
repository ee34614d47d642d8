// Preloaded: lets one process step its own wall clock, and nobody else's.
#include <dlfcn.h>

#include <atomic>
#include <ctime>

static std::atomic<long> stepped_by{0};

extern "C" {

void step_wall_clock(long seconds) { stepped_by += seconds; }

int clock_gettime(clockid_t clock, timespec* time) noexcept {
  static const auto real =
      reinterpret_cast<int (*)(clockid_t, timespec*)>(dlsym(RTLD_NEXT, "clock_gettime"));
  const int result = real(clock, time);
  if (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE) time->tv_sec += stepped_by;
  return result;
}
}
