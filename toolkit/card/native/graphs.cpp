// CUDA graphs. A replay submits the captured work again, each branch to a stream of its own.
#include <algorithm>
#include <memory>

#include "card.h"

namespace card {

struct GraphNode {
  enum { WORK, RECORD, WAIT, CALL } kind;
  size_t branch;
  Work work;
  // For a wait, the index of the node that records its event.
  size_t mark;
  std::function<void(Stream&)> call = nullptr;
};

struct Graph {
  // The streams of the capture, the one that began it first.
  std::vector<Stream*> branches;
  std::shared_ptr<std::vector<GraphNode>> nodes = std::make_shared<std::vector<GraphNode>>();
  bool is_invalid = false, is_ended = false;
  size_t block_count = 0;
};

namespace {

struct Executable {
  std::shared_ptr<std::vector<GraphNode>> nodes;
  std::vector<Stream*> branches;
  size_t block_count;
};

size_t add_node(Stream& stream, decltype(GraphNode::kind) kind, Work work = {}, size_t mark = 0) {
  Graph& graph = *stream.capture;
  size_t branch = std::find(graph.branches.begin(), graph.branches.end(), &stream) - graph.branches.begin();
  graph.nodes->push_back({kind, branch, std::move(work), mark});
  return graph.nodes->size() - 1;
}

// Whether the first branch waits, in the end, for all the work of the others.
bool is_joined(const Graph& graph) {
  using Counts = std::vector<size_t>;
  std::vector<Counts> seen(graph.branches.size(), Counts(graph.branches.size()));
  std::map<size_t, Counts> marks;
  for (size_t index = 0; index < graph.nodes->size(); index++) {
    const GraphNode& node = (*graph.nodes)[index];
    Counts& counts = seen[node.branch];
    if (node.kind == GraphNode::WORK || node.kind == GraphNode::CALL) counts[node.branch]++;
    if (node.kind == GraphNode::RECORD) marks[index] = counts;
    for (size_t each = 0; node.kind == GraphNode::WAIT && each < counts.size(); each++) {
      counts[each] = std::max(counts[each], marks[node.mark][each]);
    }
  }
  for (size_t branch = 0; branch < seen.size(); branch++) {
    if (seen[0][branch] < seen[branch][branch]) return false;
  }
  return true;
}

}  // namespace

void capture_work(Stream& stream, Work work) { add_node(stream, GraphNode::WORK, std::move(work)); }

void capture_call(Stream& stream, std::function<void(Stream&)> call) {
  size_t index = add_node(stream, GraphNode::CALL);
  (*stream.capture->nodes)[index].call = std::move(call);
}

size_t capture_record(Stream& stream) { return add_node(stream, GraphNode::RECORD); }

cudaError_t capture_wait(Stream& stream, Graph* graph, size_t mark) {
  if (!graph || graph->is_ended || (stream.capture && stream.capture != graph)) {
    if (stream.capture) stream.capture->is_invalid = true;
    return fail(cudaErrorStreamCaptureIsolation, "dependency created on uncaptured work in another stream");
  }
  if (!stream.capture) graph->branches.push_back(&stream);
  stream.capture = graph;
  add_node(stream, GraphNode::WAIT, {}, mark);
  return cudaSuccess;
}

cudaError_t refuse_in_capture(Stream& stream, const char* call) {
  stream.capture->is_invalid = true;
  return fail(cudaErrorStreamCaptureUnsupported, std::string("operation not permitted when stream is capturing: ") + call);
}

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  Locked locked;
  Stream& stream = stream_of(handle);
  if (stream.capture) return fail(cudaErrorIllegalState, "the stream is already capturing");
  stream.capture = new Graph{{&stream}};
  begin_forbidding(stream, mode);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* result) {
  Locked locked;
  Graph* graph = stream_of(handle).capture;
  if (!graph) return fail(cudaErrorIllegalState, "the stream is not capturing");
  for (Stream* branch : graph->branches) branch->capture = nullptr;
  end_forbidding(*graph->branches[0]);
  graph->is_ended = true;
  graph->block_count = block_count();
  *result = nullptr;
  if (graph->is_invalid) {
    return fail(cudaErrorStreamCaptureInvalidated, "operation failed due to a previous error during capture");
  }
  if (!is_joined(*graph)) return fail(cudaErrorStreamCaptureUnjoined, "capturing stream has unjoined work");
  *result = reinterpret_cast<cudaGraph_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  Graph* graph = stream_of(handle).capture;
  *status = graph ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return CUresult(cudaStreamIsCapturing(handle, reinterpret_cast<cudaStreamCaptureStatus*>(status)));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* dependencies) {
  if (id) *id = reinterpret_cast<uintptr_t>(stream_of(handle).capture);
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(stream_of(handle).capture);
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(handle, status);
}

CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                const CUgraphNode**,
#if CUDART_VERSION >= 13000
                                const CUgraphEdgeData**,
#endif
                                size_t*) {
  if (id) *id = reinterpret_cast<uintptr_t>(stream_of(handle).capture);
  if (graph) *graph = reinterpret_cast<CUgraph>(stream_of(handle).capture);
  return cuStreamIsCapturing(handle, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t handle, cudaGraphNode_t* nodes, size_t* count) {
  if (nodes) return lacks("the nodes of cudaGraphGetNodes");
  auto& all = *reinterpret_cast<Graph*>(handle)->nodes;
  *count = std::count_if(all.begin(), all.end(), [](auto& node) { return node.kind == GraphNode::WORK; });
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* result, cudaGraph_t handle, unsigned long long) {
  Graph& graph = *reinterpret_cast<Graph*>(handle);
  auto* executable = new Executable{graph.nodes, {nullptr}, graph.block_count};
  for (size_t branch = 1; branch < graph.branches.size(); branch++) {
    executable->branches.push_back(&new_stream(graph.branches[branch]->device));
  }
  *result = reinterpret_cast<cudaGraphExec_t>(executable);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* result, cudaGraph_t handle, unsigned long long flags) {
  return cudaGraphInstantiate(result, handle, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t handle, cudaStream_t stream) {
  if (stream_of(stream).capture) return refuse_in_capture(stream_of(stream), __func__);
  spend(figures().graph_call_time);
  Executable& graph = *reinterpret_cast<Executable*>(handle);
  // A copy's node knows host memory as it was registered then. The same address, registered again, is other memory.
  for (const GraphNode& node : *graph.nodes) {
    for (const Access& copied : {node.work.source, node.work.target}) {
      if (copied.size && is_pinned_since(copied.start, graph.block_count)) {
        return fail(cudaErrorIllegalAddress, "the graph copies host memory that was unregistered after its capture");
      }
    }
  }
  graph.branches[0] = &stream_of(stream);
  std::map<size_t, Point> marks;
  for (size_t index = 0; index < graph.nodes->size(); index++) {
    const GraphNode& node = (*graph.nodes)[index];
    Stream& branch = *graph.branches[node.branch];
    if (node.kind == GraphNode::WORK) submit(branch, node.work);
    if (node.kind == GraphNode::CALL) {
      Locked locked;
      node.call(branch);
    }
    if (node.kind == GraphNode::RECORD) {
      trace("record", &node, branch);
      marks[index] = tail_of(branch);
    }
    if (node.kind == GraphNode::WAIT) {
      trace("wait", branch, &(*graph.nodes)[node.mark]);
      wait_in_stream(branch, marks[node.mark]);
    }
  }
  return cudaSuccess;
}

// Events may still point to the graph, and its address is its capture's id, so only its nodes go.
cudaError_t cudaGraphDestroy(cudaGraph_t handle) {
  reinterpret_cast<Graph*>(handle)->nodes.reset();
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t handle) {
  delete reinterpret_cast<Executable*>(handle);
  return cudaSuccess;
}

// The card frees no object that a graph owns.
NOTHING_TO_DO(cudaUserObjectCreate) NOTHING_TO_DO(cudaUserObjectRelease) NOTHING_TO_DO(cudaGraphRetainUserObject)

}  // extern "C"
}  // namespace card
