#include "nvtx_emitter.h"

#include <nvtx3/nvToolsExt.h>

#include <cstdlib>

#include "settings.h"

namespace gpuprobe {
namespace {

constexpr size_t kMaxFactsBytes = 32 * 1024;
// The engine's arguments are longer, and would leave no room for later facts.
constexpr size_t kMaxDocumentBytes = 8 * 1024;
constexpr const char* kKinds[] = {"unknown", "decode", "prefill", "mixed", "dummy", "empty"};
constexpr const char* kPaths[] = {"unknown", "full", "piecewise", "eager"};

template <size_t N, class Enum>
std::string word(const char* const (&words)[N], Enum value) {
  return words[size_t(value) < N ? size_t(value) : 0];
}

std::string field(const char* name, int64_t value) {
  return value < 0 ? "" : std::string(" ") + name + "=" + std::to_string(value);
}

nvtxRangeId_t start(void* domain, nvtxMessageType_t type, nvtxMessageValue_t message) {
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.messageType = type;
  attributes.message = message;
  return nvtxDomainRangeStartEx(nvtxDomainHandle_t(domain), &attributes);
}

nvtxRangeId_t start(void* domain, const std::string& name) {
  nvtxMessageValue_t message{};
  message.ascii = name.c_str();
  return start(domain, NVTX_MESSAGE_TYPE_ASCII, message);
}

void* register_name(void* domain, const std::string& name) {
  return nvtxDomainRegisterStringA(nvtxDomainHandle_t(domain), name.c_str());
}

nvtxRangeId_t start_registered(void* domain, void* name) {
  nvtxMessageValue_t message{};
  message.registered = nvtxStringHandle_t(name);
  return start(domain, NVTX_MESSAGE_TYPE_REGISTERED, message);
}

void end(void* domain, nvtxRangeId_t range) {
  nvtxDomainRangeEnd(nvtxDomainHandle_t(domain), range);
}

}  // namespace

bool under_nsys() {
  static const bool found = getenv("NSYS_PROFILING_SESSION_ID") != nullptr;
  return found;
}

NvtxEmitter::NvtxEmitter() : domain_(nvtxDomainCreateA("gpuprobe")), facts_(launcher_facts()) {}

void NvtxEmitter::begin_step(const Span& step) {
  std::lock_guard lock(mutex_);
  close_step();
  const int64_t number = steps_++;
  // nsys takes only a registered name for its trigger.
  const bool captured = capture_.advance(
      step.kind,
      [&] { capture_range_ = start_registered(domain_, register_name(domain_, "capture")); },
      [&] { end(domain_, capture_range_); });
  if (!captured) return;
  step_is_open_ = true;
  step_range_ = start(domain_, "gpuprobe.step " + word(kKinds, step.kind) + field("n", number) +
                                   field("requests", step.requests) + field("tokens", step.tokens) +
                                   field("waiting", step.request_waiting));
  // In every step, since whoever drives nsys may begin a capture at any of them.
  if (facts_.empty()) return;
  if (!facts_name_) facts_name_ = register_name(domain_, "gpuprobe.facts [" + facts_ + "]");
  end(domain_, start_registered(domain_, facts_name_));
}

void NvtxEmitter::decide_step(Path path, int32_t padded_tokens, const char* reason,
                              int32_t tokens) {
  std::lock_guard lock(mutex_);
  if (!step_is_open_) return;
  end(domain_, start(domain_, "gpuprobe.decision " + word(kPaths, path) +
                                  field("padded", padded_tokens) + field("tokens", tokens) +
                                  (reason ? std::string(" reason=") + reason : "")));
}

void NvtxEmitter::set_context(int64_t tokens) {
  std::lock_guard lock(mutex_);
  if (step_is_open_) end(domain_, start(domain_, "gpuprobe.context" + field("tokens", tokens)));
}

void NvtxEmitter::begin_draft() {
  std::lock_guard lock(mutex_);
  if (step_is_open_ && draft_depth_++ == 0) draft_range_ = start(domain_, "gpuprobe.draft");
}

void NvtxEmitter::end_draft() {
  std::lock_guard lock(mutex_);
  if (draft_depth_ > 0 && --draft_depth_ == 0) end(domain_, draft_range_);
}

void NvtxEmitter::end_step() {
  std::lock_guard lock(mutex_);
  close_step();
}

void NvtxEmitter::close_step() {
  if (draft_depth_ > 0) end(domain_, draft_range_);
  if (step_is_open_) end(domain_, step_range_);
  draft_depth_ = 0;
  step_is_open_ = false;
}

void NvtxEmitter::add_facts(std::string_view json) {
  std::lock_guard lock(mutex_);
  if (json.size() > kMaxDocumentBytes || facts_.size() + json.size() > kMaxFactsBytes) return;
  if (!facts_.empty()) facts_ += ",";
  facts_ += json;
  facts_name_ = nullptr;
}

}  // namespace gpuprobe
