// The recording format. gpuprobe/model/recording_format.py mirrors it, and docs/recording-format.md
// says how it may change. A process's file is two copies of its Header, a ring of Spans, and
// frames. Its files of steps and of windows hold only frames.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gpuprobe {

constexpr char kMagic[8] = {'G', 'P', 'U', 'P', 'R', 'O', 'B', 'E'};
constexpr char kFrameMagic[4] = {'\x89', 'G', 'P', 'F'};
constexpr uint32_t kFormatVersion = 3;
constexpr size_t kHeaderCopyBytes = 512;
constexpr size_t kRingOffset = 2 * kHeaderCopyBytes;

enum class TimingMode : uint32_t { Off, Sampled, Full };
enum class Watch : uint32_t { NeverAsked, Attached, Refused };
enum class StepKind : uint8_t { Unknown, Decode, Prefill, Mixed, Dummy, Empty };
// An engine declares one of the first four.
enum class Path : uint8_t { Unknown, Full, Piecewise, Eager, Partial, Graph, Empty };
enum class CallKind : uint8_t { Kernel, Graph, Memory, Captured };
enum class OperationKind : uint8_t { Kernel, Memory };
// Why a step is inside a timing window.
enum class Cause : uint8_t { None, Scheduled, Asked, Change };
enum class Stop : uint32_t { NotStopped, WriteFailed, DiskFull, SizeCap, FileLimit };
enum class Answer : uint32_t { None, Accepted, Late, Refused, Done };

// As in gpuprobe/model/kernels/collectives.py.
enum class Collective : uint8_t {
  None,
  AllReduce,
  AllGather,
  ReduceScatter,
  SendRecv,
  Other,
  Ambiguous,
  AllToAll,
  Unnamed = 255
};

// Why something was not stored. Each has a counter in the header.
enum class Loss : uint32_t {
  Spans,
  CuptiDropped,
  BadTimestamp,
  OutsideWindow,
  Internal,
  TimingUnstored,
  Count
};

// How far a process has come. Working steps are those that are not empty.
struct Progress {
  int64_t working_steps;
  int64_t decode_steps;
  int64_t dummy_steps;
  // Its answer to the request for a timing window that it saw last.
  uint32_t request;
  Answer answer;
  int64_t first_asked_step;  // -1 until the window has begun
  int64_t last_asked_step;
};

struct Header {
  char magic[8];
  uint32_t version;
  uint32_t ring_slots;
  uint32_t pid;
  int32_t device;  // -1 until a context exists
  TimingMode timing;
  Watch watch;
  int64_t watched_until;  // 0 while launches are still counted
  char host[72];
  char boot[64];       // processes that agree in this share a steady clock
  int64_t clock_lead;  // the time line minus that clock
  uint64_t losses[size_t(Loss::Count)];
  Stop stop;       // why the last write failed, if it did
  uint32_t notes;  // facts and problems so far
  int64_t spans;   // at least so many have begun
  uint64_t captures;
  uint64_t failed_captures;
  uint64_t forgotten_graphs;
  uint64_t nccl_allreduce_calls;  // NCCL's own ranges, in and out of windows, captured or not
  uint64_t nccl_allreduce_bytes;
  Progress progress;
  uint64_t checksum;
};

// It ends the header's first copy, and tells a process that died from one that is idle.
struct Life {
  int64_t alive_at;
  int64_t exited;  // 1 once it has begun to exit by itself
  uint64_t checksum;
};

// What a set of launches holds, as seen when they were launched or captured.
struct Contents {
  uint32_t kernels;
  uint32_t named_kernels;
  uint32_t collectives;
  uint32_t ambiguous_collectives;
  uint32_t allreduces;
  uint32_t sized_allreduces;
  uint64_t allreduce_bytes;
};

struct Counts {
  Contents loose;
  Contents replayed;
  uint32_t graph_launches;
  uint32_t unsized_graph_launches;
  uint32_t captured_launches;
  uint32_t largest_graph_kernels;
};

// A step, or a time between steps in which something was launched.
struct Span {
  int64_t serial;  // from 0
  int64_t number;  // of the step; between steps, of the next
  int64_t start;
  int64_t end;       // 0 while open
  int64_t period;    // until the next step's start; -1 in the ring, and if not known
  int32_t requests;  // these three are -1 if not known
  int32_t tokens;
  int32_t padded_tokens;
  uint32_t reason;      // name id, or 0
  uint32_t range_name;  // name id of the NVTX range; 0 for a step from the C interface
  uint32_t window;      // from 1; 0 outside windows
  uint8_t is_step;
  StepKind kind;
  Path declared_path;
  int8_t request_waiting;  // since the previous step; -1 if not known
  Cause traced;
  uint8_t drafted;
  Path path;
  Path draft_path;
  uint8_t doubtful;    // bit 0, and for the draft bit 1: many kernels beside graphs of unknown size
  uint8_t follows_on;  // a request waited all through its period
  uint8_t spare[6];
  int64_t context_tokens;  // over all its requests, with its own tokens; 0 if not known
  Counts target;
  Counts draft;
  uint64_t checksum;  // only in the ring
};

struct CallRecord {
  int64_t span;  // the serial of the one that counts it
  int64_t start;
  int64_t end;
  uint32_t correlation;
  uint32_t window;        // correlation ids wrap, so they are unique only within a window
  uint32_t communicator;  // part of NCCL's hash of it, which its ranks share; 0 if not known
  CallKind kind;
  uint8_t draft;
  uint8_t sized;  // 0 if `contents` may leave out kernels
  uint8_t spare;
  Contents contents;
};

// What the hooks said a kernel was launched for.
struct Mark {
  uint16_t layer;      // in the whole model, plus 1; 0 if not known
  uint16_t operator_;  // as gpuprobe/model/operators.py numbers them; 0 if not known
  explicit operator bool() const { return layer || operator_; }
};

struct OperationRecord {
  int64_t start;
  int64_t end;
  uint32_t correlation;
  uint32_t window;
  uint32_t stream;
  uint16_t device;
  OperationKind kind;
  uint8_t spare;
  uint32_t name;  // name id, or 0
  Mark mark;
};

// The collective call that something was launched for, as the hooks or NCCL's ranges tell.
struct Message {
  int64_t bytes;   // -1 if not known
  uint32_t call;   // all that one call launches shares it, and so do the replays of that
  uint16_t group;  // its place in the facts' `groups`, plus 1; 0 if not known
  Collective collective;
  uint8_t replayed;
  explicit operator bool() const { return collective != Collective::None; }
};

struct MessageRecord {
  uint64_t row;  // among the operations of its frame
  Message message;
};

// An executable graph. A later record with its id replaces it.
struct GraphRecord {
  uint64_t id;  // from 1
  Contents contents;
  uint32_t nodes;
  uint32_t sized;
  int64_t capture_start;  // 0 if it was not captured from a stream
  int64_t capture_end;
  int64_t instantiated;
  int64_t destroyed;
  uint64_t replays;
};

struct CaptureRecord {
  int64_t start;
  int64_t end;
  uint64_t succeeded;
};

// From `time` on, the wall clock reads the time line plus `offset`.
struct ClockStep {
  int64_t time;
  int64_t offset;
};

// A slice sums up neighbouring spans: a SliceHead, Cells, Bins and its slowest Spans.
struct SliceHead {
  int64_t first_serial, end_serial;
  int64_t first_step, end_step;
  int64_t start, end;  // from its first step's start
  int64_t graph_launches, kernel_launches, captured_launches;
  int64_t graph_launches_in_steps, kernel_launches_in_steps;
  int64_t by_tokens;  // whether decode steps are told apart by their tokens too
};

struct CellKey {
  StepKind kind;
  Path path;
  Path draft_path;
  Path declared_path;
  uint8_t drafted;
  uint8_t doubtful;
  uint8_t request_waiting;  // only of a prefill
  uint8_t spare;
  uint32_t reason;
  int32_t requests;
  int32_t tokens;  // these two are -1 unless they tell steps apart
  int32_t padded_tokens;
};

struct Launches {
  Contents contents;
  uint32_t graphs, kernels;
  uint32_t draft_graphs, draft_kernels;
  uint32_t collectives_in_graphs;
  uint32_t sized;
};

// The steps of a slice that are alike.
struct Cell {
  CellKey key;
  int64_t steps;
  int64_t first_step, last_step;
  int64_t steps_with_time, time;  // those that follow on, and the sum of their periods
  int64_t durations;              // the sum over all
  int32_t least_tokens, most_tokens;
  int64_t votes;
  Launches launches;  // of one of them: of most, if most are alike
};

enum class Measure : uint32_t {
  Period,
  Duration,
  Tokens,
  PaddedTokens,
  GraphLaunches,
  KernelLaunches,
  Count
};

struct Bin {
  uint32_t kind;
  Measure measure;
  int64_t value;  // its middle
  int64_t steps;
};

enum class FrameType : uint16_t { Notes = 1, Slice, Spans, Timing };

struct FrameHeader {
  char magic[4];
  FrameType type;
  uint16_t compressed;  // 1: zlib
  uint32_t stored_bytes;
  uint32_t plain_bytes;
  // Of its spans, so that a reader can pass over it.
  int64_t first_step, end_step;
  int64_t start, end;
  int64_t longest_duration;
  uint32_t content_crc;
  uint32_t header_crc;
};

enum class Section : uint32_t {
  Names = 1,
  Facts,
  Problems,
  Spans,
  Calls,
  Operations,
  Graphs,
  Captures,
  ClockSteps,
  SliceHead,
  Cells,
  Bins,
  Messages
};

struct SectionHeader {
  Section section;
  uint32_t count;
  uint32_t bytes;
};

static_assert(sizeof(Header) == 344 && sizeof(Span) == 256 && sizeof(CallRecord) == 72 &&
              sizeof(OperationRecord) == 40 && sizeof(GraphRecord) == 88 && sizeof(Cell) == 144 &&
              sizeof(Bin) == 24 && sizeof(SliceHead) == 96 && sizeof(FrameHeader) == 64 &&
              sizeof(MessageRecord) == 24);

}  // namespace gpuprobe
