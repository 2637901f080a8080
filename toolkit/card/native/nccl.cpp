// NCCL's calls. Those that have work to do are passed on to torch_nccl.py.
#include "card.h"

namespace card {
namespace {

constexpr int NCCL_INTERNAL_ERROR = 3;
struct UniqueId { char bytes[128]; };

int (*nccl_answerer)(const char* name, const int64_t* arguments, int count) = nullptr;

template <class... Arguments> int pass_on(const char* name, Arguments... arguments) {
  const int64_t numbers[] = {int64_t(arguments)..., 0};
  return nccl_answerer && !is_stopped() ? nccl_answerer(name, numbers, sizeof...(arguments)) : NCCL_INTERNAL_ERROR;
}

}  // namespace

// Each is passed on with the same arguments: source, target, count, type, reduction, peer, communicator, stream.
#define AMONG_ALL(name) \
  UNTYPED_CALL(nccl##name, (void* source, void* target, size_t count, int type, void* comm, void* stream)) { \
    return pass_on(#name, source, target, count, type, 0, 0, comm, stream); \
  }
#define REDUCING(name) \
  UNTYPED_CALL(nccl##name, (void* source, void* target, size_t count, int type, int op, void* comm, void* stream)) { \
    return pass_on(#name, source, target, count, type, op, 0, comm, stream); \
  }
#define ROOTED(name) \
  UNTYPED_CALL(nccl##name, (void* source, void* target, size_t count, int type, int root, void* comm, void* stream)) { \
    return pass_on(#name, source, target, count, type, 0, root, comm, stream); \
  }
#define ON_ONE_BUFFER(name, kind) \
  UNTYPED_CALL(nccl##name, (void* buffer, size_t count, int type, int peer, void* comm, void* stream)) { \
    return pass_on(#kind, buffer, buffer, count, type, 0, peer, comm, stream); \
  }

extern "C" {

void card_answer_nccl_with(decltype(nccl_answerer) answerer) { nccl_answerer = answerer; }

AMONG_ALL(AllGather) AMONG_ALL(AlltoAll) REDUCING(AllReduce) REDUCING(ReduceScatter)
ROOTED(Broadcast) ROOTED(Gather) ROOTED(Scatter)
ON_ONE_BUFFER(Bcast, Broadcast) ON_ONE_BUFFER(Send, Send) ON_ONE_BUFFER(Recv, Recv)

UNTYPED_CALL(ncclReduce, (void* source, void* target, size_t count, int type, int op, int root, void* comm, void* stream)) {
  return pass_on("Reduce", source, target, count, type, op, root, comm, stream);
}

UNTYPED_CALL(ncclGetUniqueId, (UniqueId* id)) { return pass_on("GetUniqueId", id); }
UNTYPED_CALL(ncclGroupStart, ()) { return pass_on("GroupStart"); }
UNTYPED_CALL(ncclGroupEnd, ()) { return pass_on("GroupEnd"); }

UNTYPED_CALL(ncclCommInitRank, (void** comm, int size, UniqueId id, int rank)) {
  return pass_on("CommInitRank", comm, size, &id, rank);
}

UNTYPED_CALL(ncclCommInitRankConfig, (void** comm, int size, UniqueId id, int rank)) {
  return pass_on("CommInitRank", comm, size, &id, rank);
}

UNTYPED_CALL(ncclCommSplit, (void* comm, int colour, int key, void** part)) {
  return pass_on("CommSplit", comm, colour, key, part);
}

UNTYPED_CALL(ncclRedOpCreatePreMulSum, (int* op, void* scalar, int type)) {
  return pass_on("RedOpCreatePreMulSum", op, scalar, type);
}

UNTYPED_CALL(ncclCommUserRank, (void* comm, int* rank)) { return pass_on("CommUserRank", comm, rank); }
UNTYPED_CALL(ncclCommCount, (void* comm, int* size)) { return pass_on("CommCount", comm, size); }
UNTYPED_CALL(ncclCommGetAsyncError, (void*, int* error)) { return *error = 0; }

// torch's watchdog then waits to see every collective finished.
UNTYPED_CALL(ncclCommFinalize, ()) {
  for (int device = 0; device < figures().devices; device++) wait_for_device(device, NO_LINE);
  return 0;
}

NOTHING_TO_DO(ncclCommAbort) NOTHING_TO_DO(ncclCommDestroy) NOTHING_TO_DO(ncclRedOpDestroy)
NOTHING_TO_DO(ncclCommRegister) NOTHING_TO_DO(ncclCommDeregister)

}  // extern "C"
}  // namespace card
