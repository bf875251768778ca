// Devices, contexts and NVML. No compiled kernel can run.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

#include "gpu.h"

namespace {

constexpr char kName[] = "NVIDIA H100 (fake)";
constexpr int kMajor = 9;

thread_local std::vector<int> contexts;
bool is_active[gpu::kCount];

std::vector<int> numbers(const char* list) {
  std::vector<int> found;
  std::istringstream text(list);
  for (int number; text >> number; text.ignore()) found.push_back(number);
  return found;
}

std::vector<int> visible() {
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  return numbers(list ? list : "0,1,2,3,4,5,6,7");
}

int ordinal_of(CUcontext context) { return reinterpret_cast<long>(context) - 1; }

int attribute(int which, int device) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return kMajor;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return 227 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return gpu::physical(device);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

bool are_peers(int a, int b) {
  const char* alone = "FAKE_CUDA_NO_PEERS";
  return a != b && !gpu::is_listed(alone, a) && !gpu::is_listed(alone, b);
}

// Libraries register their kernels while they are loaded, before our own statics.
std::map<const void*, const char*>& kernel_names() {
  static auto* names = new std::map<const void*, const char*>;
  return *names;
}

[[noreturn]] void refuse(const void* kernel) {
  fprintf(stderr, "The fake CUDA has no stand-in for %s\n", kernel_names()[kernel]);
  abort();
}

}  // namespace

int gpu::current() { return contexts.empty() ? -1 : contexts.back(); }
int gpu::physical(int ordinal) { return visible().at(ordinal); }
CUcontext gpu::context_of(int ordinal) { return CUcontext(long(ordinal) + 1); }

int gpu::activate() {
  if (contexts.empty()) cudaSetDevice(0);
  return current();
}

bool gpu::is_listed(const char* variable, int physical) {
  for (int each : numbers(getenv(variable) ?: ""))
    if (each == physical) return true;
  return false;
}

RETURNS(cuCtxSetFlags, 0)
RETURNS(cuDevicePrimaryCtxRelease_v2, 0)
RETURNS(cuInit, 0)
RETURNS(cuTensorMapEncodeTiled, CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cudaDeviceEnablePeerAccess, 0)
RETURNS(cudaDeviceReset, 0)
RETURNS(cudaFuncSetAttribute, 0)
RETURNS(cudaGetLastError, 0)
RETURNS(cudaPeekAtLastError, 0)
RETURNS(__cudaPopCallConfiguration, 0)
RETURNS(__cudaPushCallConfiguration, 0)
RETURNS(__cudaRegisterFatBinary, 1)
RETURNS(__cudaRegisterFatBinaryEnd, 0)
RETURNS(__cudaRegisterVar, 0)
RETURNS(__cudaUnregisterFatBinary, 0)

extern "C" {

// The driver.

CUresult cuGetProcAddress(const char* name, void** found, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
  bool is_old = version < 13000 && !strcmp(name, "cuMemcpyBatchAsync");
  *found = dlsym(RTLD_DEFAULT, (std::string(name) + (is_old ? "_v1" : "_v2")).c_str());
  *found = *found ?: dlsym(RTLD_DEFAULT, name);
  if (status) *status = CUdriverProcAddressQueryResult(!*found);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  thread_local std::string message;
  message = "error " + std::to_string(error) + " of the fake CUDA";
  *text = message.c_str();
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) { return *version = 13000, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return *count = visible().size(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int number) { return *device = number, CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t* size, CUdevice) { return *size = gpu::kBytes, CUDA_SUCCESS; }

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  snprintf(name, size, "%s", kName);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  *uuid = {};
  uuid->bytes[15] = gpu::physical(device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  return *value = attribute(which, device), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return *flags = 0, *active = is_active[device], CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  is_active[device] = true;
  return *context = gpu::context_of(device), CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return *context = gpu::context_of(gpu::current()), CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return contexts.push_back(ordinal_of(context)), CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  NEEDS_CONTEXT;
  if (context) cuCtxGetCurrent(context);
  return contexts.pop_back(), CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  cuCtxPopCurrent(nullptr);
  return context ? cuCtxPushCurrent(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  NEEDS_CONTEXT;
  return *device = gpu::current(), CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned* flags) {
  NEEDS_CONTEXT;
  return *flags = 0, CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  if (!context) NEEDS_CONTEXT;
  return *id = 1 + (context ? ordinal_of(context) : gpu::current()), CUDA_SUCCESS;
}

// The runtime.

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** found, unsigned version,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  auto* result = reinterpret_cast<CUdriverProcAddressQueryResult*>(status);
  return gpu::runtime(cuGetProcAddress(name, found, version, 0, result));
}

const char* cudaGetErrorString(cudaError_t error) {
  const char* text;
  return cuGetErrorString(CUresult(error), &text), text;
}

cudaError_t cudaDriverGetVersion(int* version) { return *version = 13000, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = 13000, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = std::max(gpu::current(), 0), cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  return (*count = visible().size()) ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device) {
  if (size_t(device) >= visible().size()) return cudaErrorInvalidDevice;
  CUcontext context;
  cuDevicePrimaryCtxRetain(&context, device);
  return gpu::runtime(cuCtxSetCurrent(context));
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  return *value = attribute(which, device), cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int a, int b) {
  return *can = are_peers(gpu::physical(a), gpu::physical(b)), cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* all, int device) {
  *all = {};
  cuDeviceGetName(all->name, sizeof all->name, device);
  cuDeviceGetUuid(&all->uuid, device);
  all->totalGlobalMem = gpu::kBytes;
  all->l2CacheSize = 50 << 20;
  all->major = kMajor;
  all->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock, device);
  all->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor, device);
  all->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount, device);
  all->pciBusID = attribute(cudaDevAttrPciBusId, device);
  all->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  all->unifiedAddressing = 1;
  all->warpSize = attribute(cudaDevAttrWarpSize, device);
  return cudaSuccess;
}

void __cudaRegisterFunction(void*, const void* kernel, const char* name) {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  kernel_names()[kernel] = name;
}

int __cudaGetKernel(const void** handle, const void* kernel) { return *handle = kernel, 0; }
int __cudaLaunchKernel(const void* kernel) { refuse(kernel); }
cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t) { refuse(kernel); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void* kernel, void**) { refuse(kernel); }

// NVML. A GPU's handle is its number plus one.

const char* nvmlErrorString(int) { return "not in the fake NVML"; }
int nvmlSystemGetDriverVersion(char* text) { return strcpy(text, "580.0"), 0; }
int nvmlDeviceGetCount_v2(int* count) { return *count = gpu::kCount, 0; }
int nvmlDeviceGetIndex(long handle, int* number) { return *number = handle - 1, 0; }
int nvmlDeviceGetName(long, char* name) { return strcpy(name, kName), 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned number, long* handle) {
  return *handle = number + 1, number < gpu::kCount ? 0 : 2;
}

int nvmlDeviceGetUUID(long handle, char* uuid) {
  return sprintf(uuid, "GPU-00000000-0000-0000-0000-%012lx", handle - 1), 0;
}

int nvmlDeviceGetCudaComputeCapability(long, int* major, int* minor) {
  return *major = kMajor, *minor = 0, 0;
}

int nvmlDeviceGetMemoryInfo(long, size_t total_free_used[3]) {
  total_free_used[0] = total_free_used[1] = gpu::kBytes;
  return total_free_used[2] = 0, 0;
}

int nvmlDeviceGetP2PStatus(long a, long b, int, int* status) {
  constexpr int kOk = 0, kNotSupported = 5;
  return *status = are_peers(a - 1, b - 1) ? kOk : kNotSupported, 0;
}

}  // extern "C"

constexpr int kNvmlNotSupported = 3;
RETURNS(nvmlInit, 0)
RETURNS(nvmlInit_v2, 0)
RETURNS(nvmlInitWithFlags, 0)
RETURNS(nvmlShutdown, 0)
RETURNS(nvmlDeviceGetCpuAffinity, kNvmlNotSupported)
RETURNS(nvmlDeviceGetFieldValues, kNvmlNotSupported)
RETURNS(nvmlDeviceGetGpuFabricInfoV, kNvmlNotSupported)
RETURNS(nvmlDeviceGetNumaNodeId, kNvmlNotSupported)
RETURNS(nvmlDeviceGetNvLinkRemoteDeviceType, kNvmlNotSupported)
RETURNS(nvmlDeviceGetNvLinkRemotePciInfo_v2, kNvmlNotSupported)
RETURNS(nvmlDeviceGetPciInfo_v3, kNvmlNotSupported)
RETURNS(nvmlSystemGetConfComputeState, kNvmlNotSupported)
