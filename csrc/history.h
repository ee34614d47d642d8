#pragma once

#include <string>
#include <vector>

#include "frames.h"
#include "tally.h"

namespace gpuprobe {

// What stays of a process's steps for its whole life, in a bounded size: slices that merge as they
// age, and a thinning choice of excerpts. Each `add` returns the frame that holds the new part.
class History {
 public:
  std::string add_slice(Slice slice, Texts names);
  std::string add_excerpt(int64_t first_serial, std::string frame);
  // Down to about so many bytes.
  void shrink(size_t budget);
  std::string frames() const;

 private:
  struct KeptSlice {
    Slice slice;
    Texts names;
    std::string frame;
    void encode();
  };
  struct Excerpt {
    int64_t first_serial;
    std::string frame;
  };

  bool merge_two_slices();

  std::vector<KeptSlice> slices_;
  std::vector<Excerpt> excerpts_;
};

}  // namespace gpuprobe
