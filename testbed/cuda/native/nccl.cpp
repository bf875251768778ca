// NCCL, whose kernels cannot run here. A message is a file, so it crosses the testbed's
// hosts. As in NCCL, a rank waits for ever for a peer that has died.

// These need the CUDA compiler's own headers, and nccl.h can do without them.
#define __CUDA_BF16_H__
#define __CUDA_FP16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <string>
#include <vector>

#include "gpu.h"

struct ncclComm {
  std::string prefix;
  int rank, size;
  std::vector<long> sent, received;

  // The name of the next message between two ranks.
  std::string name(int from, int to, long& count) {
    return prefix + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(count++);
  }
};

namespace {

constexpr int kKind = gpu::kUrgent | gpu::kNeedsPython;

size_t bytes(size_t count, ncclDataType_t type) {
  switch (type) {
    case ncclFloat16: case ncclBfloat16: return 2 * count;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4 * count;
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8 * count;
    default: return count;
  }
}

void send(ncclComm_t comm, int peer, const void* from, size_t size, cudaStream_t stream) {
  gpu::enqueue(stream, kKind, [=, name = comm->name(comm->rank, peer, comm->sent[peer])] {
    std::ofstream(name + ".part").write(static_cast<const char*>(from), size);
    std::filesystem::rename(name + ".part", name);
  });
}

void receive(ncclComm_t comm, int peer, size_t size, cudaStream_t stream, std::function<void(char*)> use) {
  gpu::enqueue(stream, kKind, [=, name = comm->name(peer, comm->rank, comm->received[peer])] {
    while (access(name.c_str(), F_OK)) usleep(500);
    if (std::filesystem::file_size(name) != size) {
      fprintf(stderr, "Two ranks of the fake NCCL disagree about the size of %s\n", name.c_str());
      abort();
    }
    std::vector<char> message(size);
    std::ifstream(name).read(message.data(), size);
    std::filesystem::remove(name);
    use(message.data());
  });
}

void receive_into(ncclComm_t comm, int peer, void* to, size_t size, cudaStream_t stream) {
  receive(comm, peer, size, stream, [=](char* message) { memcpy(to, message, size); });
}

struct Bfloat16 {
  uint16_t bits;
  Bfloat16(float value) : bits((__builtin_bit_cast(uint32_t, value) + 0x8000) >> 16) {}
  operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

template <typename T>
void combine(void* into, const void* other, size_t count, ncclRedOp_t op) {
  auto* a = static_cast<T*>(into);
  auto* b = static_cast<const T*>(other);
  for (size_t i = 0; i < count; i++)
    a[i] = op == ncclSum ? T(a[i] + b[i]) : op == ncclMax ? std::max(a[i], b[i]) : std::min(a[i], b[i]);
}

decltype(&combine<float>) combiner(ncclDataType_t type) {
  switch (type) {
    case ncclBfloat16: return combine<Bfloat16>;
    case ncclFloat32: return combine<float>;
    case ncclFloat64: return combine<double>;
    case ncclInt32: return combine<int32_t>;
    case ncclInt64: return combine<int64_t>;
    case ncclUint8: return combine<uint8_t>;
    default: return nullptr;
  }
}

// Each rank gets the reduction of what all have for it, at `stride` bytes apart.
ncclResult_t reduce(const void* from, size_t stride, void* to, size_t count, ncclDataType_t type,
                    ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  auto with = combiner(type);
  if (!with || (op != ncclSum && op != ncclMax && op != ncclMin)) return ncclInvalidArgument;
  size_t size = bytes(count, type);
  for (int peer = 0; peer < comm->size; peer++)
    send(comm, peer, static_cast<const char*>(from) + peer * stride, size, stream);
  receive_into(comm, 0, to, size, stream);
  for (int peer = 1; peer < comm->size; peer++)
    receive(comm, peer, size, stream, [=](char* message) { with(to, message, count, op); });
  return ncclSuccess;
}

// NCCL's teardown is collective, and can hang if a rank calls it alone.
ncclResult_t tear_down() {
  while (getenv("FAKE_NCCL_TEARDOWN_HANGS")) sleep(1);
  return ncclSuccess;
}

}  // namespace

RETURNS(ncclGroupStart, ncclSuccess)
RETURNS(ncclGroupEnd, ncclSuccess)
RETURNS(ncclCommQueryProperties, ncclInvalidUsage)
RETURNS(ncclCommResume, ncclInvalidUsage)
RETURNS(ncclCommSplit, ncclInvalidUsage)
RETURNS(ncclCommSuspend, ncclInvalidUsage)
RETURNS(ncclCommWindowDeregister, ncclInvalidUsage)
RETURNS(ncclCommWindowRegister, ncclInvalidUsage)
RETURNS(ncclReduce, ncclInvalidUsage)

extern "C" {

const char* ncclGetErrorString(ncclResult_t) { return "not in the fake NCCL"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }
ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "fake-nccl-%x%x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  std::vector<long> counts(size);
  *comm = new ncclComm{std::filesystem::temp_directory_path() / id.internal, rank, size, counts, counts};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommAbort(ncclComm_t) { return tear_down(); }
ncclResult_t ncclCommDestroy(ncclComm_t) { return tear_down(); }
ncclResult_t ncclCommFinalize(ncclComm_t) { return tear_down(); }
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return send(comm, peer, from, bytes(count, type), stream), ncclSuccess;
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return receive_into(comm, peer, to, bytes(count, type), stream), ncclSuccess;
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  for (int peer = 0; comm->rank == root && peer < comm->size; peer++) ncclSend(from, count, type, peer, comm, stream);
  return ncclRecv(to, count, type, root, comm, stream);
}

ncclResult_t ncclBcast(void* at, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(at, at, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  for (int peer = 0; peer < comm->size; peer++) ncclSend(from, count, type, peer, comm, stream);
  for (int peer = 0; peer < comm->size; peer++)
    ncclRecv(static_cast<char*>(to) + peer * bytes(count, type), count, type, peer, comm, stream);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return reduce(from, 0, to, count, type, op, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return reduce(from, bytes(count, type), to, count, type, op, comm, stream);
}

}  // extern "C"
