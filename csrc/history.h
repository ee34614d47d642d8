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
  std::string add_slice(const Slice& slice, const Texts& names);
  std::string add_excerpt(int64_t first_serial, std::string frame);
  // Down to about so many bytes.
  void shrink(size_t budget);
  void append_frames_to(std::string& bytes) const;

 private:
  // It stays packed, which takes a seventh of the memory.
  struct KeptSlice {
    KeptSlice(const Slice& slice, const Texts& all_names);
    Slice unpacked() const;

    SliceHead head;
    size_t cells;
    Texts names;
    std::string frame;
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
