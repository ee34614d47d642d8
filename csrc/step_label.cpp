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

bool read_vllm(const char* name, Span& step) {
  int prefilling = 0, decoding = 0, tokens = -1;
  char first[128], second[128];
  if (sscanf(name, "execute_context_%9d(%127[^)])_generation_%9d(%127[^)])", &prefilling, first,
             &decoding, second) == 4) {
    const int parts[] = {leading_tokens(first), leading_tokens(second)};
    tokens = parts[0] < 0 || parts[1] < 0 ? -1 : parts[0] + parts[1];
  } else if (sscanf(name, "execute_new_%9d_cached_%9d", &prefilling, &decoding) != 2 &&
             sscanf(name, "execute_%9d_context_%9d(%*[^)])_generation_%9d", &tokens, &prefilling,
                    &decoding) != 3) {
    return false;
  }
  if (prefilling) {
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
  if (mode == "DECODE" || mode == "TARGET_VERIFY") step.kind = StepKind::Decode;
  if (mode == "EXTEND") step.kind = StepKind::Prefill;
  if (mode == "MIXED") step.kind = StepKind::Mixed;
  if (mode == "IDLE") step.kind = StepKind::Dummy;
  if (const char* tokens = strstr(name, " toks=")) sscanf(tokens, " toks=%9d", &step.tokens);
  return true;
}

}  // namespace

bool read_label(const std::string& name, Span& step) {
  return read_vllm(name.c_str(), step) || read_sglang(name.c_str(), step);
}

}  // namespace gpuprobe
