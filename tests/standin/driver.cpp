// The stand-in's libcuda. Tests say when each call and operation happens; see gpu.py.
#include <dlfcn.h>
#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtPayload.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "standin.h"

using namespace standin;

namespace {

struct Node {
  CUpti_ActivityKind kind;
  const char* name;
  uint64_t id = 0;
};

struct Driver {
  std::recursive_mutex mutex;
  std::set<std::string> names;
  std::map<uintptr_t, std::vector<Node>> graphs, executables;
  std::map<uintptr_t, uintptr_t> graph_of_capturing_stream;
  std::map<uintptr_t, uint64_t> graph_ids;
  uint64_t last_graph_id = 0;
  uint32_t correlation = 0;
  int synchronizations = 0;
  bool context_destroyed = false;
  const void* forced_function = nullptr;
};
Driver& driver = *new Driver;
const auto kContext = reinterpret_cast<CUcontext>(0xC0);
thread_local int pushed_contexts;
// As by a receive whose sender waits for this process's next step.
std::atomic<bool> gpu_is_held{false};

template <class Handle>
Handle as(uintptr_t number) {
  return reinterpret_cast<Handle>(number);
}

// The lowest free handle, so that handles are reused after they are destroyed.
uintptr_t add(std::map<uintptr_t, std::vector<Node>>& table, const std::vector<Node>& nodes) {
  uintptr_t handle = 0x100;
  while (table.count(handle)) handle += 0x10;
  table[handle] = nodes;
  return handle;
}

// STANDIN_NODES makes a belief about graph nodes false.
bool nodes_are(const char* how) {
  static const std::string chosen = getenv("STANDIN_NODES") ? getenv("STANDIN_NODES") : "";
  return chosen == how;
}

uintptr_t add_graph(const std::vector<Node>& nodes) {
  const uintptr_t graph = add(driver.graphs, nodes);
  driver.graph_ids[graph] = ++driver.last_graph_id;
  return graph;
}

// As torch's _graph_annotations takes it apart: the graph's id, and the node's number in it.
uint64_t node_id(uintptr_t graph, size_t index) {
  if (nodes_are("numbered-by-graph")) return index + 1;
  return driver.graph_ids.at(graph) << 32 | index;
}

void graph_event(CUpti_CallbackId id, uintptr_t graph, CUpti_ActivityKind kind = {},
                 uint64_t node = 0, uint64_t original = 0) {
  NodeHandle handles[] = {{node}, {original}};
  valid_nodes[0] = handles, valid_nodes[1] = handles + 1;
  CUpti_GraphData event{};
  if (node && !nodes_are("without-handles")) event.node = reinterpret_cast<CUgraphNode>(handles);
  if (original) event.originalNode = reinterpret_cast<CUgraphNode>(handles + 1);
  event.graph = as<CUgraph>(graph);
  event.nodeType = kind == CUPTI_ACTIVITY_KIND_MEMCPY        ? CU_GRAPH_NODE_TYPE_MEMCPY
                   : kind == CUPTI_ACTIVITY_KIND_MEMSET      ? CU_GRAPH_NODE_TYPE_MEMSET
                   : kind == CUPTI_ACTIVITY_KIND_GRAPH_TRACE ? CU_GRAPH_NODE_TYPE_GRAPH
                                                             : CU_GRAPH_NODE_TYPE_KERNEL;
  CUpti_ResourceData data{kContext, {}, &event};
  fire(CUPTI_CB_DOMAIN_RESOURCE, id, &data);
  valid_nodes[0] = valid_nodes[1] = nullptr;
}

uintptr_t clone_graph(uintptr_t graph) {
  const uintptr_t clone = add_graph(driver.graphs.at(graph));
  // Nothing promises that clones keep their order or their numbers.
  size_t index = driver.graphs[clone].size();
  for (Node& node : driver.graphs[clone]) {
    const uint64_t original = std::exchange(node.id, node_id(clone, --index));
    graph_event(CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED, clone, node.kind, node.id);
    if (nodes_are("cloned-silently")) continue;
    graph_event(CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED, clone, node.kind, node.id, original);
    if (nodes_are("renumbered")) node.id = node_id(clone, index ^ 1);
  }
  return clone;
}

// `times` are when the call begins and ends, or null to leave the clock alone.
template <class Body>
void call(CUpti_CallbackId id, const void* params, const int64_t* times, Body body,
          const char* symbol = reinterpret_cast<const char*>(1) /* garbage, as in Caliper #294 */) {
  if (inside_callback()) violation("the driver was called inside a callback");
  CUresult result = CUDA_ERROR_UNKNOWN;
  uint64_t shared = 0xDEAD;
  CUpti_CallbackData data{CUPTI_API_ENTER, "", params, &result, symbol, kContext, 1, &shared, 0};
  std::unique_lock lock(driver.mutex);
  data.correlationId = ++driver.correlation;
  lock.unlock();
  if (times) clock_ns = times[0];
  fire(CUPTI_CB_DOMAIN_DRIVER_API, id, &data);
  lock.lock();
  result = body(data.correlationId);
  lock.unlock();
  if (times) clock_ns = times[1];
  data.callbackSite = CUPTI_API_EXIT;
  fire(CUPTI_CB_DOMAIN_DRIVER_API, id, &data);
}

// Under capture the same callbacks fire, and a node is created inside the call.
CUresult submit(const Node& node, uint32_t correlation, uintptr_t stream, const int64_t* times) {
  const auto capturing = driver.graph_of_capturing_stream.find(stream);
  if (capturing == driver.graph_of_capturing_stream.end()) {
    run_on_gpu({node.kind, node.name, correlation, uint32_t(stream), times[2], times[3]});
  } else {
    std::vector<Node>& nodes = driver.graphs[capturing->second];
    nodes.push_back({node.kind, node.name, node_id(capturing->second, nodes.size())});
    graph_event(CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED, capturing->second, node.kind,
                nodes.back().id);
  }
  return CUDA_SUCCESS;
}

const char* keep(const char* name) {
  std::lock_guard lock(driver.mutex);
  return name ? driver.names.insert(name).first->c_str() : nullptr;
}

}  // namespace

CUresult cuInit(unsigned) {
  const char* path = getenv("CUDA_INJECTION64_PATH");
  if (void* library = path ? dlopen(path, RTLD_NOW) : nullptr) {
    reinterpret_cast<int (*)()>(dlsym(library, "InitializeInjection"))();
  }
  CUpti_ResourceData data{kContext, {}, nullptr};
  fire(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_CONTEXT_CREATED, &data);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (context != kContext || driver.context_destroyed) violation("a context that does not exist");
  pushed_contexts += 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) {
  pushed_contexts -= 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  while (gpu_is_held) usleep(1000);
  std::lock_guard lock(driver.mutex);
  if (inside_callback()) violation("the driver was called inside a callback");
  if (!driver.graph_of_capturing_stream.empty()) violation("synchronising invalidates a capture");
  if (pushed_contexts != 1) return CUDA_ERROR_INVALID_CONTEXT;
  driver.synchronizations += 1;
  wait_for_gpu();
  return CUDA_SUCCESS;
}

extern "C" {

void standin_set_time(int64_t time) { clock_ns = time; }
void standin_set_correlation(uint32_t last) { driver.correlation = last; }
void standin_wait_for_gpu() { wait_for_gpu(); }
bool standin_is_tracing() { return is_tracing(); }
void standin_hold_gpu(bool held) { gpu_is_held = held; }
void standin_fatal_error() { shut_down(); }
bool standin_flush_is_hanging() { return flush_is_hanging; }
int standin_disabled_by_thread() { return disabled_by_thread; }
int standin_synchronizations() { return driver.synchronizations; }

// What Kineto does as the torch profiler starts. It takes the records even if it cannot subscribe.
int standin_start_other_profiler() {
  CUpti_SubscriberHandle subscriber;
  const CUptiResult result = cuptiSubscribe(
      &subscriber, [](void*, CUpti_CallbackDomain, CUpti_CallbackId, const void*) {}, nullptr);
  cuptiActivityRegisterCallbacks(
      [](uint8_t** buffer, size_t* size, size_t*) {
        *buffer = static_cast<uint8_t*>(malloc(*size = 1 << 20));
      },
      [](CUcontext, uint32_t, uint8_t* buffer, size_t, size_t) { free(buffer); });
  return result;
}

void standin_destroy_context() {
  CUpti_ResourceData data{kContext, {}, nullptr};
  fire(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_CONTEXT_DESTROY_STARTING, &data);
  driver.context_destroyed = true;
}

// Later kernels get the handle that this one had.
void standin_unload_module_of(const char* kernel) {
  CUpti_ResourceData data{kContext, {}, nullptr};
  fire(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_MODULE_UNLOAD_STARTING, &data);
  driver.forced_function = keep(kernel);
}

// `times`: the call's start and end, then the operation's.
void standin_launch_kernel(int api, const char* text, uintptr_t stream, const int64_t* times,
                           bool fails) {
  const char* name = keep(text);
  const void* handle = driver.forced_function ? driver.forced_function : name;
  const auto function = static_cast<CUfunction>(const_cast<void*>(handle));
  CUlaunchConfig config{};
  const cuLaunchKernelEx_params extended{&config, function, nullptr, nullptr};
  cuLaunchKernel_params plain{};
  plain.f = function;
  const CUpti_CallbackId ids[] = {
      CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx,
      CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz,
      CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel};
  call(
      ids[api], api % 2 ? static_cast<const void*>(&extended) : &plain, times,
      [&](uint32_t correlation) {
        if (fails) return CUDA_ERROR_INVALID_VALUE;
        return submit({CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, name}, correlation, stream, times);
      },
      name);
}

void standin_copy_or_set(bool set, uintptr_t stream, const int64_t* times) {
  const cuMemcpyAsync_params params{};
  const Node node{set ? CUPTI_ACTIVITY_KIND_MEMSET : CUPTI_ACTIVITY_KIND_MEMCPY, nullptr};
  call(set ? CUPTI_DRIVER_TRACE_CBID_cuMemsetD8Async : CUPTI_DRIVER_TRACE_CBID_cuMemcpyAsync,
       &params, times,
       [&](uint32_t correlation) { return submit(node, correlation, stream, times); });
}

void standin_begin_capture(uintptr_t stream) {
  const cuStreamBeginCapture_v2_params params{as<CUstream>(stream), CU_STREAM_CAPTURE_MODE_GLOBAL};
  call(CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture_v2, &params, nullptr, [&](uint32_t) {
    driver.graph_of_capturing_stream[stream] = add_graph({});
    return CUDA_SUCCESS;
  });
}

// As through an event: no capture call names the side stream.
void standin_join_capture(uintptr_t side, uintptr_t origin) {
  std::lock_guard lock(driver.mutex);
  driver.graph_of_capturing_stream[side] = driver.graph_of_capturing_stream.at(origin);
}

uintptr_t standin_end_capture(uintptr_t stream, bool fails) {
  CUgraph graph = nullptr;
  const cuStreamEndCapture_params params{as<CUstream>(stream), &graph};
  call(CUPTI_DRIVER_TRACE_CBID_cuStreamEndCapture, &params, nullptr, [&](uint32_t) {
    if (!fails) graph = as<CUgraph>(driver.graph_of_capturing_stream.at(stream));
    driver.graph_of_capturing_stream.clear();
    return fails ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
  });
  return reinterpret_cast<uintptr_t>(graph);
}

// Instantiation clones the graph, creating each node again. Then, as torch does, the captured
// graph is destroyed.
uintptr_t standin_instantiate(uintptr_t graph) {
  CUgraphExec executable = nullptr;
  const cuGraphInstantiateWithFlags_params params{&executable, as<CUgraph>(graph), 0};
  const cuGraphInstantiateWithParams_params other{&executable, as<CUgraph>(graph), nullptr};
  const bool plain = driver.executables.size() % 2 == 0;
  const CUpti_CallbackId id = plain ? CUPTI_DRIVER_TRACE_CBID_cuGraphInstantiateWithFlags
                                    : CUPTI_DRIVER_TRACE_CBID_cuGraphInstantiateWithParams;
  call(id, plain ? static_cast<const void*>(&params) : &other, nullptr, [&](uint32_t) {
    const uintptr_t clone = clone_graph(graph);
    executable = as<CUgraphExec>(add(driver.executables, driver.graphs[clone]));
    return CUDA_SUCCESS;
  });
  std::lock_guard lock(driver.mutex);
  graph_event(CUPTI_CBID_RESOURCE_GRAPH_DESTROY_STARTING, graph);
  driver.graphs.erase(graph);
  return reinterpret_cast<uintptr_t>(executable);
}

uintptr_t standin_clone(uintptr_t graph) {
  CUgraph clone = nullptr;
  const cuGraphClone_params params{&clone, as<CUgraph>(graph)};
  call(CUPTI_DRIVER_TRACE_CBID_cuGraphClone, &params, nullptr, [&](uint32_t) {
    clone = as<CUgraph>(clone_graph(graph));
    return CUDA_SUCCESS;
  });
  return reinterpret_cast<uintptr_t>(clone);
}

void standin_update(uintptr_t executable, uintptr_t graph) {
  const cuGraphExecUpdate_v2_params params{as<CUgraphExec>(executable), as<CUgraph>(graph),
                                           nullptr};
  call(CUPTI_DRIVER_TRACE_CBID_cuGraphExecUpdate_v2, &params, nullptr, [&](uint32_t) {
    // Its nodes stay, and take the other graph's work.
    std::vector<Node> nodes = driver.graphs.at(graph), &own = driver.executables.at(executable);
    for (size_t i = 0; i < std::min(nodes.size(), own.size()); ++i) nodes[i].id = own[i].id;
    own = nodes;
    return CUDA_SUCCESS;
  });
}

void standin_add_child_graph(uintptr_t graph) {
  graph_event(CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED, graph, CUPTI_ACTIVITY_KIND_GRAPH_TRACE);
}

void standin_destroy_executable(uintptr_t executable) {
  const cuGraphExecDestroy_params params{as<CUgraphExec>(executable)};
  call(CUPTI_DRIVER_TRACE_CBID_cuGraphExecDestroy, &params, nullptr, [&](uint32_t) {
    driver.executables.erase(executable);
    return CUDA_SUCCESS;
  });
}

// `times`: the call's start and end, then each node's start, end and stream. The nodes have no
// callbacks of their own, and all carry the launch's correlation id.
void standin_launch_graph(uintptr_t executable, const int64_t* times) {
  const cuGraphLaunch_params params{as<CUgraphExec>(executable), nullptr};
  static thread_local unsigned launches;
  const CUpti_CallbackId id = ++launches % 2 ? CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch
                                             : CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch_ptsz;
  call(id, &params, times, [&](uint32_t correlation) {
    // Nothing promises that a launch creates no node of the driver's own.
    graph_event(CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED, 0x8);
    if (!is_tracing()) return CUDA_SUCCESS;
    const int64_t* next = times + 2;
    for (const Node& node : driver.executables.at(executable)) {
      const uint64_t id = nodes_are("absent-from-records") ? 0 : node.id;
      run_on_gpu({node.kind, node.name, correlation, uint32_t(next[2]), next[0], next[1], id});
      next += 3;
    }
    return CUDA_SUCCESS;
  });
}

// Through NVIDIA's own NVTX loader, as torch calls it.
void standin_push_range(const char* name) { nvtxRangePushA(name); }
void standin_pop_range() { nvtxRangePop(); }

// The range that a call of NCCL's makes. Before release 2.25 its payload has no communicator hash.
void standin_nccl_range(const char* call, uint64_t bytes, bool old_payload, uint64_t communicator) {
  // Each one's schema, and the size of its payload.
  static const std::map<std::string, std::pair<uint64_t, size_t>> schemas = {
      {"AllGather", {4, 16}},     {"AllReduce", {5, 24}}, {"Broadcast", {6, 24}},
      {"ReduceScatter", {7, 24}}, {"Send", {9, 24}},      {"Recv", {10, 24}},
      {"AlltoAll", {16, 16}}};
  static const nvtxDomainHandle_t domain = nvtxDomainCreateA("NCCL");
  const nvtxStringHandle_t name =
      nvtxDomainRegisterStringA(domain, (std::string("nccl") + call).c_str());
  const auto [schema, size] = schemas.at(call);
  const uint64_t fields[] = {communicator, bytes, 0};
  nvtxPayloadData_t payload[] = {
      {NVTX_PAYLOAD_SCHEMA_ID_STATIC_START + schema, size - 8 * old_payload, fields + old_payload}};
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
  attributes.message.registered = name;
  NVTX_PAYLOAD_EVTATTR_SET_MULTIPLE(attributes, payload)
  nvtxDomainRangePushEx(domain, &attributes);
  nvtxDomainRangePop(domain);
}
}
