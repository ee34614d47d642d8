// Receives NVTX calls directly, not through CUPTI: steps chosen by --step, and NCCL's sizes.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtPayload.h>

#include <cstring>
#include <optional>
#include <string>
#include <type_traits>
#include <unordered_map>

#include "recorder.h"
#include "step_label.h"
#include "step_pattern.h"

namespace gpuprobe {
namespace {

// A payload is {commHash, bytes} and for most calls a word more. Older releases have no commHash.
struct NcclSchema {
  uint64_t number;  // NVTX_SID_ in NCCL's nvtx.h
  Collective kind;
  size_t bytes_after_hash;
};
constexpr NcclSchema kNcclSchemas[] = {
    {5, Collective::AllReduce, 16},     {4, Collective::AllGather, 8},
    {7, Collective::ReduceScatter, 16}, {9, Collective::SendRecv, 16},
    {10, Collective::SendRecv, 16},     {16, Collective::AllToAll, 8},
    {6, Collective::Other, 16},         {8, Collective::Other, 16},
    {17, Collective::Other, 16},        {18, Collective::Other, 16},
};

// What a domain or string handle points to. Never freed, so handles stay good after a fork.
struct Registered {
  std::string text;
};

struct Ranges {
  Ranges() {
    const char* wanted = getenv("GPUPROBE_STEP");
    if (wanted && *wanted) guarded([&] { pattern.emplace(wanted); });
    guarded([&] { chooses_verification = pattern && pattern->matches("step[VERIFY bs=1]"); });
  }

  std::optional<StepPattern> pattern;
  // SGLang's drafts are then part of its steps, whether or not the pattern matches them.
  bool chooses_verification = false;
  // The id of the range that is the open step or its draft, or 0. Ranges within it are not steps.
  std::atomic<nvtxRangeId_t> open_step{0};
  std::mutex mutex;
  std::unordered_map<std::string, Registered> registered;
};

std::atomic<nvtxRangeId_t> last_range_id{0};

// Each domain has its own stack on each thread. Only the stack that holds the step matters.
struct PushedStep {
  nvtxRangeId_t id;
  nvtxDomainHandle_t domain;
  int depth;
};
thread_local PushedStep pushed_step;

std::string narrow(const wchar_t* text) {
  std::string result;
  for (; text && *text; ++text) result += uint32_t(*text) < 128 ? char(*text) : '?';
  return result;
}

std::string text_of(const char* text) { return text ? text : ""; }
std::string text_of(const wchar_t* text) { return narrow(text); }
std::string text_of(const nvtxEventAttributes_t* attributes) {
  if (!attributes) return "";
  const nvtxMessageValue_t& message = attributes->message;
  switch (attributes->messageType) {
    case NVTX_MESSAGE_TYPE_ASCII:
      return text_of(message.ascii);
    case NVTX_MESSAGE_TYPE_UNICODE:
      return text_of(message.unicode);
    case NVTX_MESSAGE_TYPE_REGISTERED:
      return message.registered ? reinterpret_cast<Registered*>(message.registered)->text : "";
    default:
      return "";
  }
}

template <class HandleType, class Char>
HandleType register_text(const Char* text) {
  Registered* found = nullptr;
  guarded([&] {
    Ranges& ranges = PerProcess<Ranges>::get();
    std::string key = text_of(text);
    // Names may hold a step number, so only those that will be needed are kept.
    const bool is_domain = std::is_same_v<HandleType, nvtxDomainHandle_t>;
    const bool is_needed =
        is_domain || (ranges.pattern && (read_draft_range(key) || ranges.pattern->matches(key)));
    if (!is_needed) key.clear();
    std::lock_guard lock(ranges.mutex);
    found = &ranges.registered.try_emplace(key, Registered{key}).first->second;
  });
  return reinterpret_cast<HandleType>(found);
}

void note_payload(const NcclSchema& schema, const nvtxPayloadData_t& payload) {
  const auto* fields = static_cast<const char*>(payload.payload);
  const bool has_hash = payload.size == schema.bytes_after_hash + 8;
  int64_t bytes = -1;
  uint32_t communicator = 0;
  if (fields && (has_hash || payload.size == schema.bytes_after_hash)) {
    memcpy(&bytes, fields + 8 * has_hash, sizeof(bytes));
    if (has_hash) memcpy(&communicator, fields, sizeof(communicator));
  }
  PerProcess<Recorder>::get().nccl_called(schema.kind, bytes, communicator);
}

void note_nccl_call(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* attributes) {
  if (!domain || !attributes || attributes->payloadType != NVTX_PAYLOAD_TYPE_EXT) return;
  if (reinterpret_cast<Registered*>(domain)->text != "NCCL") return;
  const auto* payload = reinterpret_cast<const nvtxPayloadData_t*>(attributes->payload.ullValue);
  if (!payload) return;
  for (const NcclSchema& schema : kNcclSchemas) {
    if (payload->schemaId == NVTX_PAYLOAD_SCHEMA_ID_STATIC_START + schema.number) {
      return note_payload(schema, *payload);
    }
  }
}

// Returns the range's id if it began a step or a step's draft, else 0.
template <class Message>
nvtxRangeId_t begin_step_if_chosen(Message message) {
  Ranges& ranges = PerProcess<Ranges>::get();
  if (!ranges.pattern || ranges.open_step) return 0;
  const std::string name = text_of(message);
  std::optional<DraftRange> draft = read_draft_range(name);
  if (draft) {
    // Any program may name a range "draft", so a stage counts only after an engine's label.
    const bool is_engines = draft->is_label || PerProcess<Recorder>::get().follows_label();
    const bool needs_verification = draft->is_label || draft->leads;
    if (!is_engines || (needs_verification && !ranges.chooses_verification)) draft.reset();
  }
  if (!draft && !ranges.pattern->matches(name)) return 0;
  const nvtxRangeId_t id = ++last_range_id;
  if (nvtxRangeId_t none = 0; !ranges.open_step.compare_exchange_strong(none, id)) return 0;

  Recorder& recorder = PerProcess<Recorder>::get();
  draft ? recorder.begin_draft_range(name, *draft) : recorder.begin_range(name);
  return id;
}

void NVTX_API range_end(nvtxRangeId_t id) {
  guarded([&] {
    Ranges& ranges = PerProcess<Ranges>::get();
    if (!id || ranges.open_step != id) return;
    PerProcess<Recorder>::get().end_range();
    ranges.open_step = 0;
  });
}

template <class Message>
nvtxRangeId_t NVTX_API range_start(Message message) {
  nvtxRangeId_t id = 0;
  guarded([&] { id = begin_step_if_chosen(message); });
  return id ? id : ++last_range_id;
}

template <class Message>
int push(nvtxDomainHandle_t domain, Message message) {
  guarded([&] {
    if (const nvtxRangeId_t id = begin_step_if_chosen(message)) pushed_step = {id, domain, 0};
    if (pushed_step.id && pushed_step.domain == domain) pushed_step.depth += 1;
  });
  return NVTX_NO_PUSH_POP_TRACKING;
}

int NVTX_API domain_pop(nvtxDomainHandle_t domain) {
  if (pushed_step.id && pushed_step.domain == domain && --pushed_step.depth == 0) {
    range_end(pushed_step.id);
    pushed_step = {};
  }
  return NVTX_NO_PUSH_POP_TRACKING;
}

int NVTX_API domain_push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* attributes) {
  guarded([&] { note_nccl_call(domain, attributes); });
  return push(domain, attributes);
}

template <class Message>
int NVTX_API range_push(Message message) {
  return push(nullptr, message);
}

int NVTX_API range_pop() { return domain_pop(nullptr); }

nvtxRangeId_t NVTX_API domain_start(nvtxDomainHandle_t, const nvtxEventAttributes_t* attributes) {
  return range_start(attributes);
}

void NVTX_API domain_end(nvtxDomainHandle_t, nvtxRangeId_t id) { range_end(id); }

template <class Char>
nvtxStringHandle_t NVTX_API register_string(nvtxDomainHandle_t, const Char* text) {
  return register_text<nvtxStringHandle_t>(text);
}

// One module's table of function pointers inside a shared object that embeds NVTX.
class Table {
 public:
  Table(const NvtxExportTableCallbacks& callbacks, NvtxCallbackModule module) {
    if (!callbacks.GetModuleFunctionTable(module, &slots_, &size_)) size_ = 0;
  }

  template <class Function>
  void set(unsigned id, Function* function) {
    if (id < size_ && slots_[id]) *slots_[id] = reinterpret_cast<NvtxFunctionPointer>(function);
  }

 private:
  NvtxFunctionTable slots_ = nullptr;
  unsigned size_ = 0;
};

}  // namespace
}  // namespace gpuprobe

// Called once for each shared object that embeds NVTX, with or without CUDA.
extern "C" __attribute__((visibility("default"))) int InitializeInjectionNvtx2(
    NvtxGetExportTableFunc_t get_table) {
  using namespace gpuprobe;
  using Attributes = const nvtxEventAttributes_t*;
  const auto* callbacks =
      static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS));
  if (!callbacks) return 0;

  Table core(*callbacks, NVTX_CB_MODULE_CORE);
  core.set(NVTX_CBID_CORE_RangePushA, &range_push<const char*>);
  core.set(NVTX_CBID_CORE_RangePushW, &range_push<const wchar_t*>);
  core.set(NVTX_CBID_CORE_RangePushEx, &range_push<Attributes>);
  core.set(NVTX_CBID_CORE_RangePop, &range_pop);
  core.set(NVTX_CBID_CORE_RangeStartA, &range_start<const char*>);
  core.set(NVTX_CBID_CORE_RangeStartW, &range_start<const wchar_t*>);
  core.set(NVTX_CBID_CORE_RangeStartEx, &range_start<Attributes>);
  core.set(NVTX_CBID_CORE_RangeEnd, &range_end);

  Table domains(*callbacks, NVTX_CB_MODULE_CORE2);
  domains.set(NVTX_CBID_CORE2_DomainCreateA, &register_text<nvtxDomainHandle_t, char>);
  domains.set(NVTX_CBID_CORE2_DomainCreateW, &register_text<nvtxDomainHandle_t, wchar_t>);
  domains.set(NVTX_CBID_CORE2_DomainRegisterStringA, &register_string<char>);
  domains.set(NVTX_CBID_CORE2_DomainRegisterStringW, &register_string<wchar_t>);
  domains.set(NVTX_CBID_CORE2_DomainRangePushEx, &domain_push);
  domains.set(NVTX_CBID_CORE2_DomainRangePop, &domain_pop);
  domains.set(NVTX_CBID_CORE2_DomainRangeStartEx, &domain_start);
  domains.set(NVTX_CBID_CORE2_DomainRangeEnd, &domain_end);
  return 1;
}
