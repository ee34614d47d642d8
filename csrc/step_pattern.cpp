#include "step_pattern.h"

#include <regex>

namespace gpuprobe {

// std::regex recurses for each character, on the stack of the program's own thread.
constexpr size_t kMaxMatchedBytes = 256;

struct StepPattern::Compiled {
  std::regex regex;
};

StepPattern::StepPattern(const char* pattern) : compiled_(new Compiled{std::regex(pattern)}) {}

StepPattern::~StepPattern() = default;

bool StepPattern::matches(std::string_view name) const {
  name = name.substr(0, kMaxMatchedBytes);
  return std::regex_search(name.begin(), name.end(), compiled_->regex,
                           std::regex_constants::match_continuous);
}

}  // namespace gpuprobe
