#include "step_label.h"

#include <cstdio>
#include <cstring>

namespace gpuprobe {
namespace {

// "7", or "sq7sk100".
int leading_tokens(const char* text) {
  int tokens = -1;
  sscanf(text + (strncmp(text, "sq", 2) == 0 ? 2 : 0), "%9d", &tokens);
  return tokens;
}

// Whether the requests that a label counts as context came with their cache, and only decode.
bool arrive_decoding(int64_t arriving, const char* first, int64_t decoding, const char* second) {
  const int64_t tokens = leading_tokens(first), others = leading_tokens(second);
  int with_context = -1;
  sscanf(first, "sq%*9dsk%9d", &with_context);
  if (!decoding || tokens < 0 || others < 0) return false;
  if (with_context >= 0 && with_context <= tokens) return false;
  return tokens == arriving || tokens * decoding == others * arriving;
}

bool read_vllm(const char* name, Span& step) {
  int prefilling = 0, decoding = 0, tokens = -1;
  char first[128] = "", second[128] = "";
  if (sscanf(name, "execute_context_%9d(%127[^)])_generation_%9d(%127[^)])", &prefilling, first,
             &decoding, second) == 4) {
    const int parts[] = {leading_tokens(first), leading_tokens(second)};
    tokens = parts[0] < 0 || parts[1] < 0 ? -1 : parts[0] + parts[1];
  } else if (sscanf(name, "execute_new_%9d_cached_%9d", &prefilling, &decoding) != 2 &&
             sscanf(name, "execute_%9d_context_%9d(%127[^)])_generation_%9d(%127[^)])", &tokens,
                    &prefilling, first, &decoding, second) < 4) {
    return false;
  }
  if (prefilling && !arrive_decoding(prefilling, first, decoding, second)) {
    step.kind = decoding ? StepKind::Mixed : StepKind::Prefill;
  } else {
    step.kind = decoding ? StepKind::Decode : StepKind::Empty;
  }
  step.requests = prefilling + decoding;
  step.tokens = tokens;
  return true;
}

bool read_sglang(const char* name, Span& step) {
  char text[32];
  if (sscanf(name, "step[%31[A-Z_0-9] bs=%9d", text, &step.requests) < 1) return false;
  const std::string mode = text;
  if (mode == "DECODE" || mode == "VERIFY" || mode == "TARGET_VERIFY") step.kind = StepKind::Decode;
  if (mode == "EXTEND" || mode == "SPLIT_PREFILL") step.kind = StepKind::Prefill;
  if (mode == "MIXED") step.kind = StepKind::Mixed;
  if (mode == "IDLE") step.kind = StepKind::Dummy;
  if (const char* tokens = strstr(name, " toks=")) sscanf(tokens, " toks=%9d", &step.tokens);
  return true;
}

bool starts_with(std::string_view name, std::string_view start) {
  return name.substr(0, start.size()) == start;
}

}  // namespace

std::optional<DraftRange> read_draft_range(std::string_view name) {
  if (starts_with(name, "step[DRAFT")) {
    const auto has = [&](const char* sign) { return name.find(sign) != name.npos; };
    return DraftRange{!has("[DRAFT_EXTEND") && !has(" toks=") && !has(" c_sq="), true};
  }
  if (!starts_with(name, "draft") && !starts_with(name, "gpu_model_runner: ")) return {};
  name = name.substr(0, name.find(", "));
  if (name == "draft") return DraftRange{true, false};
  if (name == "draft_extend" || name == "gpu_model_runner: draft") return DraftRange{false, false};
  return {};
}

bool read_label(const std::string& name, Span& step) {
  return read_vllm(name.c_str(), step) || read_sglang(name.c_str(), step);
}

}  // namespace gpuprobe
