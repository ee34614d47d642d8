// Only the driver's calls are followed: a runtime launch passes through the driver, and Triton and
// NCCL call it directly. The callbacks run on the program's threads and never call the driver.
#include "cupti_callbacks.h"

#include <cstring>

#include "recorder.h"

namespace gpuprobe {
namespace {

enum class Role : uint8_t {
  Ignored,
  Kernel,
  KernelWithConfig,
  KernelOnManyDevices,
  GraphLaunch,
  Memory,
  BeginCapture,
  EndCapture,
  Clone,
  Instantiate,
  Update,
  DestroyExecutable,
};

struct DriverCall {
  CUpti_CallbackId id;
  Role role;
  bool required = false;  // without it the counts would be wrong, not merely less detailed
};

#define ID(name) CUPTI_DRIVER_TRACE_CBID_##name
constexpr DriverCall kDriverCalls[] = {
    {ID(cuLaunchKernel), Role::Kernel, true},
    {ID(cuLaunchKernel_ptsz), Role::Kernel, true},
    {ID(cuLaunchKernelEx), Role::KernelWithConfig, true},
    {ID(cuLaunchKernelEx_ptsz), Role::KernelWithConfig, true},
    {ID(cuLaunchCooperativeKernel), Role::Kernel},
    {ID(cuLaunchCooperativeKernel_ptsz), Role::Kernel},
    {ID(cuLaunchCooperativeKernelMultiDevice), Role::KernelOnManyDevices},
    {ID(cuLaunch), Role::Kernel},
    {ID(cuLaunchGrid), Role::Kernel},
    {ID(cuLaunchGridAsync), Role::Kernel},
    {ID(cuGraphLaunch), Role::GraphLaunch, true},
    {ID(cuGraphLaunch_ptsz), Role::GraphLaunch, true},
    {ID(cuStreamBeginCapture), Role::BeginCapture},
    {ID(cuStreamBeginCapture_ptsz), Role::BeginCapture},
    {ID(cuStreamBeginCapture_v2), Role::BeginCapture, true},
    {ID(cuStreamBeginCapture_v2_ptsz), Role::BeginCapture, true},
    {ID(cuStreamBeginCaptureToGraph), Role::BeginCapture},
    {ID(cuStreamBeginCaptureToGraph_ptsz), Role::BeginCapture},
    {ID(cuStreamBeginRecaptureToGraph), Role::BeginCapture},
    {ID(cuStreamBeginRecaptureToGraph_ptsz), Role::BeginCapture},
    {ID(cuStreamEndCapture), Role::EndCapture, true},
    {ID(cuStreamEndCapture_ptsz), Role::EndCapture, true},
    {ID(cuGraphClone), Role::Clone},
    {ID(cuGraphInstantiate), Role::Instantiate},
    {ID(cuGraphInstantiate_v2), Role::Instantiate},
    {ID(cuGraphInstantiateWithFlags), Role::Instantiate},
    {ID(cuGraphInstantiateWithParams), Role::Instantiate},
    {ID(cuGraphInstantiateWithParams_ptsz), Role::Instantiate},
    {ID(cuGraphExecUpdate), Role::Update},
    {ID(cuGraphExecUpdate_v2), Role::Update},
    {ID(cuGraphExecDestroy), Role::DestroyExecutable},
};
#undef ID

// Room for the copy calls of releases newer than our headers, which are found by name.
constexpr CUpti_CallbackId kMaxDriverId = 2048;
Role roles[kMaxDriverId];

// A captured call creates a graph node on its own thread, before it returns. Unlike a list of
// capturing streams, this also catches streams that joined the capture through an event.
struct CreatedNode {
  bool present;
  Handle graph;
  uint64_t id;  // only of a kernel that may get a mark
};
thread_local CreatedNode created_node;

// The variants of a call begin with the same arguments, so one struct reads them all.
template <class Params>
const Params& arguments(const CUpti_CallbackData& data) {
  return *static_cast<const Params*>(data.functionParams);
}

Handle kernel_function(Role role, const CUpti_CallbackData& data) {
  if (role == Role::Kernel) return arguments<cuLaunchKernel_params>(data).f;
  if (role == Role::KernelWithConfig) return arguments<cuLaunchKernelEx_params>(data).f;
  return nullptr;
}

Message message_of(Recorder& recorder, Role role, const CUpti_CallbackData& data) {
  if (role == Role::GraphLaunch || !is_communicating()) return {};
  if (role == Role::Memory) return message_of_copy();
  const auto found = recorder.classifier.classify(kernel_function(role, data), data.symbolName);
  return message_of_kernel(found.collective, found.nccl).message;
}

// The per-thread default stream has one handle on all threads.
Handle capture_stream(const CUpti_CallbackData& data) {
  const CUstream stream = arguments<cuStreamEndCapture_params>(data).hStream;
  return stream && stream != CU_STREAM_PER_THREAD ? Handle(stream) : Handle(&created_node);
}

bool succeeded(const CUpti_CallbackData& data) {
  return *static_cast<const CUresult*>(data.functionReturnValue) == CUDA_SUCCESS;
}

// What a call's entry leaves for its exit. Nearly always 0: no window, and no capture anywhere.
constexpr uint64_t kMayBeCaptured = uint64_t(1) << 63;

void on_work_call(Recorder& recorder, CuptiTracer& tracer, Role role,
                  const CUpti_CallbackData& data) {
  if (data.callbackSite == CUPTI_API_ENTER) {
    created_node = {};
    *data.correlationData = (recorder.timing.in_window() ? recorder.now() : 0) |
                            (recorder.timing.capture_is_open() ? kMayBeCaptured : 0);
    // Now, since its record may be delivered before the call returns.
    if (recorder.timing.in_window()) {
      const Mark mark = role >= Role::GraphLaunch ? Mark{} : current_mark();
      recorder.launch_marks.launching(data.correlationId, mark, message_of(recorder, role, data));
    }
    return;
  }
  if (!succeeded(data)) return;
  const Call call{int64_t(*data.correlationData & ~kMayBeCaptured), data.correlationId};
  // With no capture open, a node that the driver makes for itself must not hide a launch.
  const CreatedNode node = *data.correlationData & kMayBeCaptured ? created_node : CreatedNode{};
  if (call.start) tracer.context_used(data.context);

  if (role == Role::Memory) {
    if (!node.present) recorder.memory_call_made(call);
  } else if (role == Role::GraphLaunch) {
    // A replay may make such a node too, while another thread happens to be capturing.
    const auto& launch = arguments<cuGraphLaunch_params>(data);
    const bool captured = node.present && recorder.graphs.captures_here(launch.hStream);
    recorder.graph_launched(call, launch.hGraph, captured);
  } else {
    const Message message = node.id ? message_of(recorder, role, data) : Message{};
    if (node.id && (message || current_mark())) {
      recorder.node_marks.captured(node.graph, node.id, current_mark(), message, data.symbolName);
    }
    recorder.kernel_launched(call, kernel_function(role, data), data.symbolName, node.graph,
                             node.present);
  }
}

// The path of nearly every launch. It returns false if there is more to do than to count.
bool count_plain_launch(Recorder& recorder, Role role, const CUpti_CallbackData& data) {
  if (data.callbackSite == CUPTI_API_ENTER) {
    *data.correlationData = 0;
    return !recorder.timing.in_window() && !recorder.timing.capture_is_open();
  }
  if (*data.correlationData || !succeeded(data)) return false;
  recorder.count_kernel(kernel_function(role, data), data.symbolName);
  return true;
}

void on_capture_ended(Recorder& recorder, const CUpti_CallbackData& data, CUresult result) {
  // After these two the stream is still capturing.
  if (result == CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD ||
      result == CUDA_ERROR_STREAM_CAPTURE_UNMATCHED) {
    return;
  }
  const CUgraph* graph = arguments<cuStreamEndCapture_params>(data).phGraph;
  if (recorder.graphs.capture_ended(capture_stream(data),
                                    result == CUDA_SUCCESS && graph ? *graph : nullptr,
                                    recorder.now())) {
    recorder.timing.capture_ends();
  }
}

void on_graph_call(Recorder& recorder, Role role, const CUpti_CallbackData& data) {
  if (data.callbackSite == CUPTI_API_ENTER) {
    end_kernel_sequence();
    if (role == Role::BeginCapture) recorder.timing.capture_begins();
    if (role == Role::Clone || role == Role::Instantiate) recorder.node_marks.begin_cloning();
    return;
  }
  const CUresult result = *static_cast<const CUresult*>(data.functionReturnValue);
  if (role == Role::EndCapture) return on_capture_ended(recorder, data, result);
  if (result != CUDA_SUCCESS) {
    if (role == Role::BeginCapture) recorder.timing.capture_ends();
    return;
  }
  Graphs& graphs = recorder.graphs;
  if (role == Role::BeginCapture) {
    graphs.capture_began(capture_stream(data), recorder.now());
  } else if (role == Role::Clone) {
    const auto& clone = arguments<cuGraphClone_params>(data);
    graphs.cloned(*clone.phGraphClone, clone.originalGraph);
    recorder.node_marks.graph_cloned(*clone.phGraphClone);
  } else if (role == Role::Instantiate) {
    const auto& made = arguments<cuGraphInstantiateWithFlags_params>(data);
    graphs.instantiated(*made.phGraphExec, made.hGraph, recorder.now());
    recorder.node_marks.instantiated(*made.phGraphExec);
  } else if (role == Role::Update) {
    const auto& update = arguments<cuGraphExecUpdate_v2_params>(data);
    graphs.updated(update.hGraphExec, update.hGraph, recorder.now());
    recorder.node_marks.updated(update.hGraphExec);
  } else if (role == Role::DestroyExecutable) {
    const Handle executable = arguments<cuGraphExecDestroy_params>(data).hGraphExec;
    graphs.executable_destroyed(executable, recorder.now());
    recorder.node_marks.executable_destroyed(executable);
  }
}

NodeKind kind_of(CUgraphNodeType type) {
  if (type == CU_GRAPH_NODE_TYPE_KERNEL) return NodeKind::Kernel;
  const bool nested = type == CU_GRAPH_NODE_TYPE_GRAPH || type == CU_GRAPH_NODE_TYPE_CONDITIONAL;
  return nested ? NodeKind::HidesKernels : NodeKind::NoKernel;
}

// 0 if CUPTI does not tell. NVIDIA's sample cuda_graphs_trace asks in the same two callbacks.
uint64_t id_of(const CuptiLibrary& cupti, CUgraphNode node) {
  uint64_t id = 0;
  const auto ask = cupti.get_graph_node_id;
  return node && ask && ask(node, &id) == CUPTI_SUCCESS ? id : 0;
}

void on_resource(Recorder& recorder, CuptiTracer& tracer, CUpti_CallbackId id,
                 const CUpti_ResourceData& data) {
  const auto* graph = static_cast<const CUpti_GraphData*>(data.resourceDescriptor);
  if (id == CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED && graph) {
    const NodeKind kind = kind_of(graph->nodeType);
    const bool is_marked = kind == NodeKind::Kernel &&
                           recorder.settings.timing != TimingMode::Off &&
                           (current_mark() || is_communicating());
    created_node = {true, graph->graph, is_marked ? id_of(tracer.cupti, graph->node) : 0};
    recorder.graphs.node_created(graph->graph, kind);
  } else if (id == CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED && graph) {
    if (!recorder.node_marks.are_in_use()) return;
    recorder.node_marks.cloned(id_of(tracer.cupti, graph->node),
                               id_of(tracer.cupti, graph->originalNode));
  } else if (id == CUPTI_CBID_RESOURCE_GRAPH_DESTROY_STARTING && graph) {
    recorder.graphs.destroyed(graph->graph);
    recorder.node_marks.graph_destroyed(graph->graph);
  } else if (id == CUPTI_CBID_RESOURCE_MODULE_UNLOAD_STARTING) {
    recorder.classifier.forget();
  } else if (id == CUPTI_CBID_RESOURCE_CONTEXT_DESTROY_STARTING) {
    tracer.context_destroyed(data.context);
  } else if (id == CUPTI_CBID_RESOURCE_CONTEXT_CREATED) {
    uint32_t device = 0;
    if (tracer.cupti.get_device_id(data.context, &device) == CUPTI_SUCCESS) {
      publish(recorder.log.header().device, int32_t(device));
      recorder.log.save_header();
    }
  }
}

void on_state(Recorder& recorder, CuptiTracer& tracer, CUpti_CallbackId id,
              const CUpti_StateData& data) {
  const bool fatal = id == CUPTI_CBID_STATE_FATAL_ERROR;
  if (fatal) {
    tracer.subscriber = nullptr;
    recorder.timing.tracer_died();
    recorder.clock.follow(nullptr);
    recorder.stop_watching();
  }
  const char* message = data.notification.message;
  recorder.log.problem(
      std::string(fatal ? "CUPTI shut down, so later launches were not seen" : "CUPTI reported") +
      ": error " + std::to_string(int(data.notification.result)) + ", " +
      (message ? message : "with no message"));
}

void CUPTIAPI on_callback(void*, CUpti_CallbackDomain domain, CUpti_CallbackId id,
                          const void* data) {
  // Both are null in a forked child, where CUDA is unusable.
  Recorder* recorder = PerProcess<Recorder>::existing();
  CuptiTracer* tracer = PerProcess<CuptiTracer>::existing();
  if (!recorder || !tracer || !data) return;
  const bool is_call = domain == CUPTI_CB_DOMAIN_DRIVER_API && id < kMaxDriverId;
  const Role role = is_call ? roles[id] : Role::Ignored;
  const auto* call = static_cast<const CUpti_CallbackData*>(data);
  const bool is_kernel = role == Role::Kernel || role == Role::KernelWithConfig;
  if (is_kernel && count_plain_launch(*recorder, role, *call)) return;
  guarded([&] {
    if (role >= Role::BeginCapture) {
      on_graph_call(*recorder, role, *call);
    } else if (role != Role::Ignored) {
      on_work_call(*recorder, *tracer, role, *call);
    } else if (domain == CUPTI_CB_DOMAIN_RESOURCE) {
      on_resource(*recorder, *tracer, id, *static_cast<const CUpti_ResourceData*>(data));
    } else if (domain == CUPTI_CB_DOMAIN_STATE) {
      on_state(*recorder, *tracer, id, *static_cast<const CUpti_StateData*>(data));
    }
  });
}

bool is_memory_call(const CuptiLibrary& cupti, CUpti_CallbackId id) {
  const char* name = nullptr;
  if (cupti.get_callback_name(CUPTI_CB_DOMAIN_DRIVER_API, id, &name) != CUPTI_SUCCESS) return false;
  return name && (strncmp(name, "cuMemcpy", 8) == 0 || strncmp(name, "cuMemset", 8) == 0);
}

}  // namespace

std::string subscribe_to_driver(CuptiTracer& tracer, bool memory_calls_too) {
  const CuptiLibrary& cupti = tracer.cupti;
  CUpti_SubscriberHandle subscriber = nullptr;
  if (const CUptiResult result = cupti.subscribe(&subscriber, on_callback, nullptr)) {
    return cupti.describe("cuptiSubscribe", result);
  }
  // Ids are enabled one by one, because an older CUPTI refuses the newer ones.
  CUptiResult failure = CUPTI_SUCCESS;
  const auto enable = [&](CUpti_CallbackDomain domain, CUpti_CallbackId id, bool required) {
    const CUptiResult result = cupti.enable_callback(1, subscriber, domain, id);
    if (required && result != CUPTI_SUCCESS) failure = result;
  };
  for (const DriverCall& call : kDriverCalls) {
    roles[call.id] = call.role;
    enable(CUPTI_CB_DOMAIN_DRIVER_API, call.id, call.required);
  }
  for (CUpti_CallbackId id = 1; memory_calls_too && id < kMaxDriverId; ++id) {
    if (!is_memory_call(cupti, id)) continue;
    roles[id] = Role::Memory;
    enable(CUPTI_CB_DOMAIN_DRIVER_API, id, false);
  }
  enable(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED, true);
  enable(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED, false);
  enable(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_GRAPH_DESTROY_STARTING, true);
  enable(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_MODULE_UNLOAD_STARTING, false);
  enable(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_CONTEXT_CREATED, false);
  enable(CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_CONTEXT_DESTROY_STARTING, true);
  enable(CUPTI_CB_DOMAIN_STATE, CUPTI_CBID_STATE_FATAL_ERROR, false);
  enable(CUPTI_CB_DOMAIN_STATE, CUPTI_CBID_STATE_ERROR, false);
  if (failure == CUPTI_SUCCESS) {
    tracer.subscriber = subscriber;
    return "";
  }
  cupti.unsubscribe(subscriber);
  return cupti.describe("cuptiEnableCallback", failure);
}

}  // namespace gpuprobe
