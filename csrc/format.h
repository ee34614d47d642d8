// The recording format. gpuprobe/record/format.py mirrors it, and docs/recording-format.md says
// how it may change. A file is a Header, then blocks that each hold records of one type.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gpuprobe {

constexpr char kMagic[8] = {'G', 'P', 'U', 'P', 'R', 'O', 'B', 'E'};
constexpr uint32_t kFormatVersion = 2;
constexpr uint32_t kHeaderBytes = 4096;
constexpr uint32_t kBlockBytes = 64 * 1024;

enum class TimingMode : uint32_t { Off, Sampled, Full };
enum class Watch : uint32_t { NeverAsked, Attached, Refused };
enum class StepKind : uint8_t { Unknown, Decode, Prefill, Mixed, Dummy, Empty };
enum class DeclaredPath : uint8_t { None, Full, Piecewise, Eager };
enum class CallKind : uint8_t { Kernel, Graph, Memory, Captured };
enum class OperationKind : uint8_t { Kernel, Memory };
enum class Traced : uint8_t { Unknown, No, Yes };
enum class Stop : uint32_t { NotStopped, WriteFailed, DiskFull, SizeCap, FileLimit };
enum class TextKind : uint8_t { Name, Facts, Problem };

// The full list is in gpuprobe/kernel_names.py.
enum class Collective : uint8_t { None = 0, AllReduce = 1, Ambiguous = 6, Unnamed = 255 };

// Why something was not stored. Each has a counter in the header.
enum class Loss : uint32_t { LogFull, CuptiDropped, BadTimestamp, OutsideWindow, Internal, Count };

struct Header {
  char magic[8];
  uint32_t version;
  uint32_t header_bytes;
  uint32_t block_bytes;
  uint32_t blocks;
  uint32_t pid;
  int32_t device;  // -1 until a context exists
  TimingMode timing;
  Watch watch;
  int64_t watched_until;  // 0 while launches are still counted
  char host[72];
  uint64_t losses[size_t(Loss::Count)];
  Stop stop;              // why the file grows no more
  uint32_t request_seen;  // the id of a live request for a timing window; readers ignore it
};

enum class RecordType : uint32_t {
  Unused,
  Text,
  Step,
  Counts,
  Call,
  Operation,
  Graph,
  Capture,
  DraftCounts
};
constexpr size_t kRecordTypes = 9;

struct BlockHeader {
  RecordType type;
  uint32_t record_bytes;
};

// In every record `committed` comes first and is written last.

struct TextRecord {
  static constexpr RecordType kType = RecordType::Text;
  uint32_t committed;
  uint32_t id;  // from 1; the parts of a long text share it
  uint32_t offset;
  uint32_t total_bytes;
  TextKind kind;
  char bytes[111];
};

struct StepRecord {
  static constexpr RecordType kType = RecordType::Step;
  uint32_t committed;
  StepKind kind;
  DeclaredPath declared_path;
  int8_t request_waiting;  // since the previous step; -1 if not known
  Traced traced;           // whether it began inside a timing window
  int64_t start;
  int64_t end;  // 0 while open
  int64_t number;
  int32_t requests;  // these three are -1 if not known
  int32_t tokens;
  int32_t padded_tokens;
  uint32_t reason;      // text id, or 0
  uint32_t range_name;  // text id of the NVTX range; 0 for a step from the C interface
  uint32_t drafted;     // 1 if it has a DraftCountsRecord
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

// The launches that have no CallRecord, from `start` to the next CountsRecord. Updated in place.
struct CountsRecord {
  static constexpr RecordType kType = RecordType::Counts;
  uint32_t committed;
  uint32_t captured_launches;
  int64_t start;
  Contents loose;
  Contents replayed;
  uint32_t graph_launches;
  uint32_t unsized_graph_launches;
  uint32_t largest_graph_kernels;
  uint32_t nccl_allreduce_calls;  // NCCL's own ranges, in and out of windows, captured or not
  uint64_t nccl_allreduce_bytes;
};

// The same for a draft model's launches, in the whole of the step that begins at `start`.
struct DraftCountsRecord : CountsRecord {
  static constexpr RecordType kType = RecordType::DraftCounts;
};

struct CallRecord {
  static constexpr RecordType kType = RecordType::Call;
  uint32_t committed;
  CallKind kind;
  Collective collective;
  uint8_t draft;
  uint8_t padding;
  uint32_t correlation;
  uint32_t window;  // correlation ids wrap, so they are unique only within a window
  int64_t start;
  int64_t end;
  int64_t allreduce_bytes;  // -1 if not known
  uint32_t graph;           // GraphRecord::id, or 0
  uint32_t communicator;    // part of NCCL's hash of it, which its ranks share; 0 if not known
};

struct OperationRecord {
  static constexpr RecordType kType = RecordType::Operation;
  uint32_t committed;
  OperationKind kind;
  uint8_t padding;
  uint16_t device;
  uint32_t correlation;
  uint32_t window;
  int64_t start;
  int64_t end;
  uint32_t stream;
  uint32_t name;  // text id, or 0
};

// An executable graph. `replays` and `destroyed` are updated in place.
struct GraphRecord {
  static constexpr RecordType kType = RecordType::Graph;
  uint32_t committed;
  uint32_t id;  // from 1
  Contents contents;
  uint32_t nodes;
  uint32_t sized;         // 0 if `contents` may leave out kernels
  int64_t capture_start;  // 0 if it was not captured from a stream
  int64_t capture_end;
  int64_t instantiated;
  int64_t destroyed;
  uint64_t replays;
};

struct CaptureRecord {
  static constexpr RecordType kType = RecordType::Capture;
  uint32_t committed;
  uint32_t succeeded;
  int64_t start;
  int64_t end;
};

static_assert(sizeof(Header) == 168 && sizeof(TextRecord) == 128 && sizeof(StepRecord) == 56 &&
              sizeof(CountsRecord) == 104 && sizeof(CallRecord) == 48 &&
              sizeof(OperationRecord) == 40 && sizeof(GraphRecord) == 88 &&
              sizeof(CaptureRecord) == 24);

}  // namespace gpuprobe
