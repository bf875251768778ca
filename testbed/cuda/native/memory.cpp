// Device memory, pinned memory, and copies.
//
// An allocation is a file in memory, so that another process can map it. Touching an
// address that is reserved but not mapped kills the process.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "gpu.h"

namespace {

constexpr int kHost = -1, kNoFile = -1;
constexpr size_t kGranule = 2 << 20;

struct Range {
  char* start;
  size_t size;
  int device;
  // Only what cudaMalloc and cudaHostAlloc return keeps its file.
  int file = kNoFile;
  bool is_borrowed = false;
  long id = 0;
};

struct Physical {
  int device, file;
  size_t size;
};

struct IpcHandle {
  int process, file, gpu;
  size_t size;
};

struct State {
  std::mutex mutex;
  std::map<char*, Range> ranges;
  long last_id = 0;
  std::atomic<size_t> used[gpu::kCount] = {};
}& state = *new State;

char* pointer(CUdeviceptr at) { return reinterpret_cast<char*>(at); }

void remember(Range range) {
  std::lock_guard lock(state.mutex);
  range.id = ++state.last_id;
  state.ranges[range.start] = range;
}

void forget(char* start, size_t size) {
  std::lock_guard lock(state.mutex);
  state.ranges.erase(state.ranges.lower_bound(start), state.ranges.lower_bound(start + size));
}

std::optional<Range> range_of(const void* at) {
  std::lock_guard lock(state.mutex);
  auto after = state.ranges.upper_bound((char*)at);
  if (after == state.ranges.begin()) return {};
  Range range = std::prev(after)->second;
  return at < range.start + range.size ? std::optional(range) : std::nullopt;
}

bool is_on_device(const void* at) {
  auto range = range_of(at);
  return range && range->device != kHost;
}

int new_file(size_t size) {
  int file = memfd_create("fake GPU memory", MFD_CLOEXEC);
  return ftruncate(file, size) ? kNoFile : file;
}

bool take(int device, size_t size) {
  if (device == kHost || (state.used[device] += size) <= gpu::kBytes) return true;
  return state.used[device] -= size, false;
}

CUresult map(void** at, Range range) {
  *at = mmap(nullptr, range.size, PROT_READ | PROT_WRITE, MAP_SHARED, range.file, 0);
  if (*at == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  range.start = static_cast<char*>(*at);
  return remember(range), CUDA_SUCCESS;
}

CUresult allocate(void** at, size_t size, int device) {
  if (!size) return *at = nullptr, CUDA_SUCCESS;
  if (!take(device, size)) return CUDA_ERROR_OUT_OF_MEMORY;
  return map(at, {nullptr, size, device, new_file(size)});
}

CUresult release(void* at) {
  auto range = range_of(at);
  if (!range) return at ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
  cuCtxSynchronize();
  if (range->device != kHost && !range->is_borrowed) state.used[range->device] -= range->size;
  forget(range->start, range->size);
  munmap(range->start, range->size);
  return close(range->file), CUDA_SUCCESS;
}

// As in CUDA, memory that is not pinned is read before the call returns, and a copy
// into it has ended by then.
CUresult copy(void* to, const void* from, size_t size, CUstream stream) {
  if (range_of(from)) {
    gpu::enqueue(stream, gpu::kPlain, [=] { memmove(to, from, size); });
  } else {
    std::string staged(static_cast<const char*>(from), size);
    gpu::enqueue(stream, gpu::kPlain, [=] { memcpy(to, staged.data(), size); });
  }
  if (!range_of(to)) gpu::synchronize(stream);
  return CUDA_SUCCESS;
}

bool leaves_its_allocation(char* at, size_t size) {
  auto range = range_of(at);
  return range && range->file != kNoFile && at + size > range->start + range->size;
}

}  // namespace

RETURNS(cuPointerSetAttribute, 0)
RETURNS(cuMemRetainAllocationHandle, CUDA_ERROR_INVALID_VALUE)
RETURNS(cuMemAllocManaged, CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cuMemExportToShareableHandle, CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cuMemGetAllocationPropertiesFromHandle, CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cuMemImportFromShareableHandle, CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cuMemPoolDestroy, CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cuMemPoolExportPointer, CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cuMemPoolExportToShareableHandle, CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cuMemPoolImportFromShareableHandle, CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cuMemPoolImportPointer, CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cuMemPoolSetAccess, CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cuMemRangeGetAttribute, CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cuMemcpyHtoD_v2, CUDA_ERROR_NOT_SUPPORTED)

extern "C" {

// The driver.

CUresult cuMemAlloc(CUdeviceptr* at, size_t size) {
  NEEDS_CONTEXT;
  return allocate(reinterpret_cast<void**>(at), size, gpu::current());
}

CUresult cuMemFree(CUdeviceptr at) { return release(pointer(at)); }

CUresult cuMemHostRegister(void* at, size_t size, unsigned) {
  NEEDS_CONTEXT;
  if (range_of(at)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  return remember({static_cast<char*>(at), size, kHost}), CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* at) {
  if (!range_of(at)) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
  return forget(static_cast<char*>(at), 1), CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* size, CUdeviceptr at) {
  auto range = range_of(pointer(at));
  if (!range) return CUDA_ERROR_NOT_FOUND;
  if (start) *start = CUdeviceptr(range->start);
  if (size) *size = range->size;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr at) {
  auto found = range_of(pointer(at));
  Range range = found.value_or(Range{nullptr, 0, -2});
  bool is_legacy = range.device >= 0 && range.file != kNoFile;
  auto answer = [&](auto typed) {
    memcpy(value, &typed, sizeof typed);
    return found ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  };
  switch (which) {
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: return answer(range.id);
    case CU_POINTER_ATTRIBUTE_CONTEXT: return answer(gpu::context_of(is_legacy ? range.device : -1));
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return answer(range.device);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: return answer(is_legacy);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: return answer(CUmemoryPool());
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return answer(range.size);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return answer(range.start);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return answer(!found ? 0 : int(range.device == kHost ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE));
    default: return answer(0);
  }
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* which, void** values, CUdeviceptr at) {
  for (unsigned i = 0; i < count; i++) cuPointerGetAttribute(values[i], which[i], at);
  return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr at) {
  auto range = range_of(pointer(at));
  if (!range || range->device == kHost || range->file == kNoFile) return CUDA_ERROR_INVALID_VALUE;
  IpcHandle fields{getpid(), range->file, gpu::physical(range->device), range->size};
  *handle = {};
  return memcpy(handle, &fields, sizeof fields), CUDA_SUCCESS;
}

// A GPU in FAKE_CUDA_BROKEN_LINKS claims to reach its peers, but gets other memory.
CUresult cuIpcOpenMemHandle(CUdeviceptr* at, CUipcMemHandle handle, unsigned) {
  NEEDS_CONTEXT;
  IpcHandle theirs;
  memcpy(&theirs, &handle, sizeof theirs);
  int ours = gpu::physical(gpu::current());
  auto either = [&](const char* list) {
    return ours != theirs.gpu && (gpu::is_listed(list, ours) || gpu::is_listed(list, theirs.gpu));
  };
  if (either("FAKE_CUDA_NO_PEERS")) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  auto path = "/proc/" + std::to_string(theirs.process) + "/fd/" + std::to_string(theirs.file);
  int file = either("FAKE_CUDA_BROKEN_LINKS") ? new_file(theirs.size) : open(path.c_str(), O_RDWR | O_CLOEXEC);
  return map(reinterpret_cast<void**>(at), {nullptr, theirs.size, gpu::current(), file, true});
}

CUresult cuIpcCloseMemHandle(CUdeviceptr at) { return release(pointer(at)); }

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  NEEDS_CONTEXT;
  return copy(pointer(to), pointer(from), size, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return cuMemcpyAsync(to, from, size, stream);
}

CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                            CUmemcpyAttributes*, size_t*, size_t, CUstream stream) {
  if (!stream || stream == CU_STREAM_LEGACY) return CUDA_ERROR_INVALID_VALUE;
  for (size_t i = 0; i < count; i++) {
    for (CUdeviceptr at : {to[i], from[i]})
      if (leaves_its_allocation(pointer(at), sizes[i])) return CUDA_ERROR_INVALID_VALUE;
    copy(pointer(to[i]), pointer(from[i]), sizes[i], stream);
  }
  return CUDA_SUCCESS;
}

// As CUDA 12 declares it.
CUresult cuMemcpyBatchAsync_v1(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                               CUmemcpyAttributes*, size_t*, size_t, size_t*, CUstream stream) {
  return cuMemcpyBatchAsync(to, from, sizes, count, nullptr, nullptr, 0, stream);
}

// Virtual memory.

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  return *size = kGranule, CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* at, size_t size, size_t, CUdeviceptr, unsigned long long) {
  void* start = mmap(nullptr, size + kGranule, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *at = (CUdeviceptr(start) / kGranule + 1) * kGranule, CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr at, size_t size) { return CUresult(!!munmap(pointer(at), size)); }

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* wanted,
                     unsigned long long) {
  if (wanted->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_ERROR_NOT_PERMITTED;
  if (!take(wanted->location.id, size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = CUmemGenericAllocationHandle(new Physical{wanted->location.id, new_file(size), size});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  auto* memory = reinterpret_cast<Physical*>(handle);
  state.used[memory->device] -= memory->size;
  close(memory->file);
  return delete memory, CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr at, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  auto* memory = reinterpret_cast<Physical*>(handle);
  remember({pointer(at), size, memory->device});
  return CUresult(mmap(pointer(at), size, PROT_NONE, MAP_SHARED | MAP_FIXED, memory->file, offset) == MAP_FAILED);
}

CUresult cuMemSetAccess(CUdeviceptr at, size_t size, const CUmemAccessDesc*, size_t) {
  return CUresult(!!mprotect(pointer(at), size, PROT_READ | PROT_WRITE));
}

CUresult cuMemUnmap(CUdeviceptr at, size_t size) {
  forget(pointer(at), size);
  int how = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
  return CUresult(mmap(pointer(at), size, PROT_NONE, how, -1, 0) == MAP_FAILED);
}

// The runtime.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return *total = gpu::kBytes, *free = gpu::kBytes - state.used[gpu::activate()], cudaSuccess;
}

cudaError_t cudaMalloc(void** at, size_t size) { return gpu::runtime(allocate(at, size, gpu::activate())); }
cudaError_t cudaFree(void* at) { return gpu::activate(), gpu::runtime(release(at)); }
cudaError_t cudaHostAlloc(void** at, size_t size, unsigned) { return gpu::runtime(allocate(at, size, kHost)); }
cudaError_t cudaFreeHost(void* at) { return gpu::runtime(release(at)); }
cudaError_t cudaHostUnregister(void* at) { return gpu::runtime(cuMemHostUnregister(at)); }
cudaError_t cudaIpcCloseMemHandle(void* at) { return gpu::runtime(release(at)); }

cudaError_t cudaHostRegister(void* at, size_t size, unsigned flags) {
  return gpu::activate(), gpu::runtime(cuMemHostRegister(at, size, flags));
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* at, unsigned) {
  return *on_device = at, range_of(at) ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* all, const void* at) {
  auto range = range_of(at);
  *all = {};
  all->type = is_on_device(at) ? cudaMemoryTypeDevice : range ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  all->device = is_on_device(at) ? range->device : std::max(gpu::current(), 0);
  all->devicePointer = all->hostPointer = const_cast<void*>(at);
  return cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* at) {
  return gpu::runtime(cuIpcGetMemHandle(reinterpret_cast<CUipcMemHandle*>(handle), CUdeviceptr(at)));
}

cudaError_t cudaIpcOpenMemHandle(void** at, cudaIpcMemHandle_t handle, unsigned flags) {
  gpu::activate();
  auto* as_number = reinterpret_cast<CUdeviceptr*>(at);
  return gpu::runtime(cuIpcOpenMemHandle(as_number, reinterpret_cast<CUipcMemHandle&>(handle), flags));
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  return gpu::runtime(copy(to, from, size, stream));
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  return copy(to, from, size, nullptr), cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  return gpu::enqueue(stream, gpu::kPlain, [=] { memset(to, value, size); }), cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr), cudaStreamSynchronize(nullptr);
}

}  // extern "C"
