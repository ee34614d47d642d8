// Preloaded: counts the allocations, locks and system calls that a stretch of launches makes.
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <iterator>

namespace {

enum { kAllocations, kLocks, kSystemCalls, kCounters };
__attribute__((tls_model("initial-exec"))) thread_local int64_t counted[kCounters];

struct Job {
  void (*launch)(int64_t, bool);
  int64_t count;
  int64_t* result;
  std::atomic<bool> done;
};

// From here on this thread's system calls do nothing but raise SIGSYS.
bool trap_system_calls() {
  signal(SIGSYS, [](int) { counted[kSystemCalls] += 1; });
  sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_rt_sigreturn, 2, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  sock_fprog program{std::size(rules), rules};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

void* run(void* data) {
  Job& job = *static_cast<Job*>(data);
  job.launch(1, false);  // The loader allocates a thread's storage at its first use.
  const bool trapping = trap_system_calls();
  for (int64_t& count : counted) count = 0;
  job.launch(job.count, false);
  for (int i = 0; i < kCounters; ++i) job.result[i] = trapping ? counted[i] : -1;
  job.done = true;
  syscall(SYS_exit, 0);
  return nullptr;
}

}  // namespace

extern "C" {

void* __libc_malloc(size_t);

void* malloc(size_t bytes) noexcept {
  counted[kAllocations] += 1;
  return __libc_malloc(bytes);
}

int pthread_mutex_lock(pthread_mutex_t* mutex) noexcept {
  static int (*real)(pthread_mutex_t*);
  if (!real) real = reinterpret_cast<decltype(real)>(dlsym(RTLD_NEXT, "pthread_mutex_lock"));
  counted[kLocks] += 1;
  return real(mutex);
}

// Fills `result` with the allocations, locks and system calls.
void audit_launches(void (*launch)(int64_t, bool), int64_t count, int64_t* result) {
  Job job{launch, count, result, {false}};
  pthread_t thread;
  pthread_create(&thread, nullptr, run, &job);
  while (!job.done) usleep(1000);
}
}
