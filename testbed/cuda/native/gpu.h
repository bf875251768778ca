// What the parts of the fake CUDA share. It has eight GPUs, whose memory is the host's.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <functional>

namespace gpu {

constexpr int kCount = 8;
constexpr size_t kBytes = size_t(2) << 30;

// The calling thread's device, or -1 if the thread has no context.
int current();
// The same, as the runtime sees it: a thread with no context gets device 0.
int activate();
// The GPU behind an ordinal of CUDA_VISIBLE_DEVICES.
int physical(int ordinal);
CUcontext context_of(int ordinal);
// Whether a variable's list of physical GPUs, such as "2,3", has this one.
bool is_listed(const char* variable, int physical);

// Work that another process may wait for is kUrgent, as that wait cannot hurry it.
enum Kind { kPlain = 0, kUrgent = 1, kNeedsPython = 2 };
void enqueue(CUstream stream, int kind, std::function<void()> work);
void synchronize(CUstream stream);

inline cudaError_t runtime(CUresult status) { return cudaError_t(status); }

}  // namespace gpu

#define NEEDS_CONTEXT \
  if (gpu::current() < 0) return CUDA_ERROR_INVALID_CONTEXT

// A function that only returns a status, whatever its header says that it takes.
#define RETURNS(name, status)                 \
  extern "C" int name##_fake() __asm__(#name); \
  int name##_fake() { return status; }
