#include "messages.h"

#include <algorithm>
#include <atomic>

namespace gpuprobe {
namespace {

constexpr size_t kDeepest = 4, kKinds = size_t(Collective::AllToAll) + 1;

struct EngineCall {
  Message message;
  bool by_copy;
};

struct Calls {
  size_t depth;
  uint32_t nccl_kinds;            // a bit for each of `nccl` that holds something
  EngineCall open[kDeepest + 1];  // the first is never written, and stands for none
  KernelMessage nccl[kKinds];
  Message latest;

  const EngineCall& innermost() const { return open[depth <= kDeepest ? depth : 0]; }
};
thread_local Calls calls;

std::atomic<uint32_t> last_call{0};

Message new_message(Collective kind, uint16_t group, int64_t bytes) {
  const uint32_t call = last_call.fetch_add(1, std::memory_order_relaxed);
  return {std::max<int64_t>(bytes, -1), call, group, kind, 0};
}

// A kernel's name need not be that of the call: an all-to-all runs as sends and receives.
KernelMessage nccl_range_of(const Calls& own, Collective by_name) {
  if (size_t(by_name) < kKinds && own.nccl_kinds >> size_t(by_name) & 1) {
    return own.nccl[size_t(by_name)];
  }
  if (__builtin_popcount(own.nccl_kinds) != 1) return {};
  const KernelMessage& only = own.nccl[__builtin_ctz(own.nccl_kinds)];
  const Collective kind = only.message.collective;
  const bool is_by_sends = kind == Collective::AllToAll || kind == Collective::Other;
  const bool fits =
      by_name == Collective::Ambiguous || (by_name == Collective::SendRecv && is_by_sends);
  return fits ? only : KernelMessage{};
}

}  // namespace

void begin_collective(Collective kind, uint16_t group, int64_t bytes, CallStyle style) {
  Calls& own = calls;
  const EngineCall outer = own.innermost();
  if (++own.depth > kDeepest) return;
  if (outer.message.collective == kind) {
    own.open[own.depth] = outer;
    return;
  }
  if (style != CallStyle::SecondHalf || own.latest.collective != kind) {
    own.latest = new_message(kind, group, bytes);
  }
  own.open[own.depth] = {own.latest, style == CallStyle::ByCopy};
}

void end_collective() { calls.depth -= calls.depth > 0; }

void note_nccl_range(Collective kind, int64_t bytes, uint32_t communicator) {
  Calls& own = calls;
  KernelMessage& pending = own.nccl[size_t(kind)];
  if (own.nccl_kinds >> size_t(kind) & 1) {
    int64_t& sum = pending.message.bytes;
    if (sum < 0 || bytes < 0 || __builtin_add_overflow(sum, bytes, &sum)) sum = -1;
  } else {
    pending.message = new_message(kind, 0, bytes);
    own.latest = {};
  }
  pending.communicator = communicator;
  own.nccl_kinds |= 1u << size_t(kind);
}

void forget_nccl_ranges() { calls.nccl_kinds = 0; }

bool is_communicating() {
  const Calls& own = calls;
  return own.depth || own.nccl_kinds;
}

Message message_of_copy() {
  const EngineCall& call = calls.innermost();
  return call.by_copy ? call.message : Message{};
}

KernelMessage message_of_kernel(Collective by_name, bool is_nccl) {
  const Calls& own = calls;
  KernelMessage found = is_nccl ? nccl_range_of(own, by_name) : KernelMessage{};
  const Message& engines = own.innermost().message;
  if (!engines) return found;
  if (engines.bytes >= 0 || !found.message) return {engines, found.communicator};
  // A call that states no size, as for a pipeline's several tensors, is a message for each.
  found.message.collective = engines.collective;
  found.message.group = engines.group;
  return found;
}

}  // namespace gpuprobe
