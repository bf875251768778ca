// Streams that lag, and events.
//
// Each stream has a thread that does its work in order, but late: up to two seconds
// after it was queued, by the seed in FAKE_CUDA_SEED. Waiting for work makes it happen
// at once, and so does one query in four. So only work that nobody waits for is late.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "gpu.h"

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

struct CUstream_st {
  struct Work {
    std::function<void()> run;
    Clock::time_point due;
  };
  std::deque<Work> queue;
  // Positions, counted in pieces of work since the stream was made.
  uint64_t queued = 0, wanted = 0, done = 0, last_python = 0;
  Clock::time_point next_due = Clock::time_point::max();
  std::condition_variable has_work, has_advanced;
};

// A position in a stream.
struct CUevent_st {
  CUstream stream = nullptr;
  uint64_t position = 0;
};

namespace {

// Never destroyed, as the streams' threads outlive main().
struct State {
  std::mutex mutex;
  std::vector<CUstream> started;
  CUstream_st defaults[gpu::kCount];
  std::mt19937 random{unsigned(atoi(getenv("FAKE_CUDA_SEED") ?: "0"))};
}& state = *new State;

CUstream resolve(CUstream stream) {
  bool is_default = reinterpret_cast<size_t>(stream) <= size_t(CU_STREAM_PER_THREAD);
  return is_default ? &state.defaults[gpu::activate()] : stream;
}

void serve(CUstream stream) {
  for (Lock lock(state.mutex);;) {
    if (Clock::now() >= stream->next_due) {
      stream->next_due = Clock::time_point::max();
      uint64_t position = stream->done;
      for (auto& work : stream->queue) {
        ++position;
        if (work.due <= Clock::now()) stream->wanted = std::max(stream->wanted, position);
        else stream->next_due = std::min(stream->next_due, work.due);
      }
    }
    if (stream->done >= stream->wanted) {
      if (stream->queue.empty()) stream->has_work.wait(lock);
      else stream->has_work.wait_until(lock, stream->next_due);
      continue;
    }
    auto run = std::move(stream->queue.front().run);
    lock.unlock();
    run();
    lock.lock();
    stream->queue.pop_front();
    ++stream->done;
    stream->has_advanced.notify_all();
  }
}

CUevent_st end_of(CUstream stream) {
  stream = resolve(stream);
  Lock lock(state.mutex);
  return {stream, stream->queued};
}

void hurry(CUevent_st event) {
  event.stream->wanted = std::max(event.stream->wanted, event.position);
  event.stream->has_work.notify_one();
}

template <typename Function>
Function* python(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

void wait_for(CUevent_st event) {
  Lock lock(state.mutex);
  auto is_done = [&] { return !event.stream || event.stream->done >= event.position; };
  if (is_done()) return;
  hurry(event);
  // Kernels need Python's lock, which the caller may hold.
  void* thread = nullptr;
  if (event.stream->last_python > event.stream->done && python<int()>("PyGILState_Check")())
    thread = python<void*()>("PyEval_SaveThread")();
  event.stream->has_advanced.wait(lock, is_done);
  lock.unlock();
  if (thread) python<void(void*)>("PyEval_RestoreThread")(thread);
}

CUresult query(CUevent_st event) {
  Lock lock(state.mutex);
  if (!event.stream || event.stream->done >= event.position) return CUDA_SUCCESS;
  if (state.random() % 4 == 0) hurry(event);
  lock.unlock();
  // A caller that spins would keep the stream's thread from a core.
  std::this_thread::yield();
  return CUDA_ERROR_NOT_READY;
}

}  // namespace

void gpu::enqueue(CUstream stream, int kind, std::function<void()> work) {
  stream = resolve(stream);
  Lock lock(state.mutex);
  auto lag = kind & kUrgent ? state.random() % 10 : 1000 + state.random() % 1000;
  auto due = Clock::now() + std::chrono::milliseconds(lag);
  if (!stream->queued++) {
    state.started.push_back(stream);
    std::thread(serve, stream).detach();
  }
  stream->queue.push_back({std::move(work), due});
  if (kind & kNeedsPython) stream->last_python = stream->queued;
  if (due < stream->next_due || stream->queue.size() == 1) {
    stream->next_due = std::min(stream->next_due, due);
    stream->has_work.notify_one();
  }
}

void gpu::synchronize(CUstream stream) { wait_for(end_of(stream)); }

RETURNS(cuStreamDestroy_v2, 0)
RETURNS(cudaStreamDestroy, 0)
RETURNS(cudaThreadExchangeStreamCaptureMode, 0)

extern "C" {

// Queues a kernel that is written in Python.
void fakeLaunch(CUstream stream, void (*kernel)(long), long number) {
  gpu::enqueue(stream, gpu::kNeedsPython, [=] { kernel(number); });
}

// The driver.

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  NEEDS_CONTEXT;
  return *stream = new CUstream_st, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) { return gpu::synchronize(stream), CUDA_SUCCESS; }
CUresult cuStreamQuery(CUstream stream) { return query(end_of(stream)); }

CUresult cuCtxSynchronize() {
  Lock lock(state.mutex);
  auto all = state.started;
  lock.unlock();
  for (CUstream stream : all) gpu::synchronize(stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback call, void* data, unsigned) {
  gpu::enqueue(stream, gpu::kUrgent, [=] { call(stream, CUDA_SUCCESS, data); });
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  gpu::enqueue(stream, gpu::kNeedsPython, [until = *event] { wait_for(until); });
  return CUDA_SUCCESS;
}

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr at, cuuint64_t value, unsigned) {
  auto* flag = reinterpret_cast<std::atomic<uint64_t>*>(at);
  gpu::enqueue(stream, gpu::kUrgent, [=] { *flag = value; });
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitValue64(CUstream stream, CUdeviceptr at, cuuint64_t least, unsigned how) {
  if (how != CU_STREAM_WAIT_VALUE_GEQ) return CUDA_ERROR_NOT_SUPPORTED;
  auto* flag = reinterpret_cast<std::atomic<uint64_t>*>(at);
  gpu::enqueue(stream, gpu::kNeedsPython, [=] {
    while (int64_t(*flag - least) < 0) usleep(500);
  });
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  NEEDS_CONTEXT;
  return *event = new CUevent_st, CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) { return *event = end_of(stream), CUDA_SUCCESS; }
CUresult cuEventQuery(CUevent event) { return query(*event); }
CUresult cuEventSynchronize(CUevent event) { return wait_for(*event), CUDA_SUCCESS; }

// The runtime.

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return gpu::activate(), gpu::runtime(cuStreamCreate(stream, flags));
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return gpu::runtime(cuStreamSynchronize(stream)); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return gpu::runtime(cuStreamQuery(stream)); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return *priority = 0, cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return gpu::runtime(cuCtxSynchronize()); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -3, cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return gpu::runtime(cuStreamWaitEvent(stream, event, flags));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return gpu::activate(), gpu::runtime(cuEventCreate(event, flags));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return gpu::runtime(cuEventRecord(event, stream));
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return gpu::runtime(cuEventDestroy(event)); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return cudaEventRecordWithFlags(event, stream, 0); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return gpu::runtime(cuEventQuery(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return gpu::runtime(cuEventSynchronize(event)); }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) { return *ms = 1, cudaSuccess; }

}  // extern "C"
