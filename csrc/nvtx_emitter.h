#pragma once

#include <mutex>
#include <string>
#include <string_view>

#include "format.h"
#include "nsys_capture.h"

namespace gpuprobe {

bool under_nsys();

// Under Nsight Systems, repeats what the hooks say as NVTX ranges, so that its export has the same
// steps as a recording. gpuprobe/readers/common/hook_ranges.py reads them back.
class NvtxEmitter {
 public:
  NvtxEmitter();

  void begin_step(const Span& step);
  void decide_step(Path path, int32_t padded_tokens, const char* reason, int32_t tokens);
  void set_context(int64_t tokens);
  void begin_draft();
  void end_draft();
  void end_step();
  void add_facts(std::string_view json);

 private:
  void close_step();

  std::mutex mutex_;
  NsysCapture capture_;
  void* const domain_;
  std::string facts_;
  void* facts_name_ = nullptr;  // null until the present facts are registered
  int64_t steps_ = 0;
  int draft_depth_ = 0;
  bool step_is_open_ = false;
  uint64_t capture_range_ = 0, step_range_ = 0, draft_range_ = 0;
};

}  // namespace gpuprobe
