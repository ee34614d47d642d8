// What `gpuprobe record` put in the environment.
#pragma once

#include <string>

#include "format.h"

namespace gpuprobe {

// Empty, or 0, if it is not set.
std::string variable(const char* name);
uint64_t number_variable(const char* name);
// What a launcher such as torchrun says of this process, as JSON. Empty if it says nothing.
std::string launcher_facts();

struct Settings {
  static Settings from_environment();

  std::string folder;  // empty: record nothing
  TimingMode timing = TimingMode::Sampled;
  uint64_t record_budget = 0;
  uint64_t size_cap = 0;
  bool steps_from_ranges = false;
};

}  // namespace gpuprobe
