#pragma once

#include <memory>
#include <string_view>

namespace gpuprobe {

// The regular expression of `record --step`, matched from the start of a range's name.
class StepPattern {
 public:
  // Throws std::exception if the pattern is not valid.
  explicit StepPattern(const char* pattern);
  ~StepPattern();
  bool matches(std::string_view name) const;

 private:
  struct Compiled;
  std::unique_ptr<Compiled> compiled_;
};

}  // namespace gpuprobe
