#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

namespace gpuprobe {

// Which of these ascending moments to give up: never the first or the last, and the one that leaves
// the smallest gap for its age. What remains covers the whole life, most densely near its end.
// There must be at least three.
inline size_t least_missed(const std::vector<int64_t>& moments) {
  size_t best = 1;
  double least = INFINITY;
  for (size_t index = 1; index + 1 < moments.size(); ++index) {
    const double gap = double(moments[index + 1]) - double(moments[index - 1]);
    const double age = double(moments.back()) - double(moments[index]);
    if (const double loss = gap / std::sqrt(std::abs(age) + 1); loss < least) {
      least = loss;
      best = index;
    }
  }
  return best;
}

}  // namespace gpuprobe
