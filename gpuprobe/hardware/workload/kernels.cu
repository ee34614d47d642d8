// Compiled at run time by NVRTC, so it includes no header. Launch each with one thread.
// Every kernel adds one to `runs`: the GPU's own count of what ran.

__device__ unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// The timer keeps its rate whatever the GPU's clocks do. It may tick only once a microsecond.
extern "C" __global__ void selftest_spin(unsigned int* runs, unsigned long long duration_ns) {
  const unsigned long long start = nanoseconds();
  atomicAdd(runs, 1u);
  while (nanoseconds() - start < duration_ns) {
  }
}

extern "C" __global__ void selftest_count(unsigned int* runs) { atomicAdd(runs, 1u); }

// Named like vLLM's allreduce, which the recorder can count only if a launch gives its name.
extern "C" __global__ void selftest_not_cross_device_reduce_1stage(unsigned int* runs) {
  atomicAdd(runs, 1u);
}
