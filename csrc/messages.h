// Which collective call a thread is launching for: an engine's, or one of NCCL's.
#pragma once

#include "format.h"

namespace gpuprobe {

enum class CallStyle {
  Plain,
  ByCopy,     // its copies belong to it too
  SecondHalf  // of this thread's latest call, if that is of the same kind
};

// Between these, the thread launches for an engine's collective. They nest, and an inner call of
// the same kind is part of the outer.
void begin_collective(Collective kind, uint16_t group, int64_t bytes, CallStyle style);
void end_collective();

// NCCL's range gives the size, and this thread's next NCCL kernel carries it. Within a group the
// launch comes after the ranges have closed, and may serve several of them.
void note_nccl_range(Collective kind, int64_t bytes, uint32_t communicator);
void forget_nccl_ranges();

// If not, the next two have nothing to tell.
bool is_communicating();
Message message_of_copy();

struct KernelMessage {
  Message message;
  uint32_t communicator;
};
KernelMessage message_of_kernel(Collective by_name, bool is_nccl);

}  // namespace gpuprobe
