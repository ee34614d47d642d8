// Sums spans up into slices, which can be merged without losing a count.
#pragma once

#include <vector>

#include "format.h"

namespace gpuprobe {

// Timing windows, too, take a step of unknown kind for a decode step.
inline bool decodes(StepKind kind) { return kind == StepKind::Decode || kind == StepKind::Unknown; }

// By the rules of gpuprobe/analysis/steps/replay.py, from the counts alone.
void find_paths(Span& step, bool watched);
// Fills in what only the next step can tell.
void settle(Span& step, const Span& next);
// Time that passed in waiting for a request is no step's.
inline int64_t duration_of(const Span& step) {
  return step.follows_on ? step.period : step.end - step.start;
}

struct Slice {
  Slice() = default;
  // There must be at least one span.
  Slice(const Span* spans, size_t count, bool by_tokens);
  void absorb(const Slice& later);

  SliceHead head{};
  std::vector<Cell> cells;  // in the order of their keys' bytes
  std::vector<Bin> bins;
  std::vector<Span> slowest;  // of each kind, in the order in which they ran

 private:
  void combine();
};

}  // namespace gpuprobe
