// Just enough of the CUDA runtime to run the norm kernels on the CPU, for tests.
//
// Each thread of a block is a fiber. Warps run one after another, each as far as its next __syncthreads, so that
// without that barrier a warp reads shared memory that is still NaN. This file is compiled without sanitizers, and
// tells them about the fibers; to ThreadSanitizer, only __syncthreads orders the threads of a block, as on a GPU.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "device.h"
#include "norm.h"

#undef blockDim  // here it is a member of a launch's configuration

// Null unless that sanitizer is loaded.
extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** fake_stack, const void* bottom, size_t size);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* fake_stack, const void** old_bottom, size_t* old_size);
[[gnu::weak]] void __asan_poison_memory_region(const void* address, size_t size);
[[gnu::weak]] void __asan_unpoison_memory_region(const void* address, size_t size);
}

constexpr int kWarp = 32, kMaxThreads = 1024;
constexpr int kDefaultSharedBytes = 48 * 1024, kH100SharedBytes = 227 * 1024;
constexpr size_t kStackBytes = 128 * 1024;

// Tests read and set this, as `State` in __init__.py.
struct State {
  int64_t shared_limit = kH100SharedBytes, launch_error = 0;
  int64_t launches = 0, stream = 0, kernel = 0, blocks = 0, block_rows = 0, loaded_bytes = 0, widest_load = 0;
} emulator_state;

namespace sharded::cuda {
uint4 shared_memory[kH100SharedBytes / sizeof(uint4) + 1];
}

namespace {

using sharded::cuda::Job;
using sharded::cuda::shared_memory;

enum Status { kRunnable, kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  ucontext_t start;
  void* paused[5];
  bool started;
  uint3 index;
  const void* stack;
  size_t stack_bytes;
  void* in_tsan;
  Status status;
  int barriers, shuffles;
  float offered[2];  // a lane may reach its next shuffle before its neighbour has read this one
};

Fiber scheduler, fibers[kMaxThreads];
Fiber* running = &scheduler;
dim3 block;
uint3 block_at;
void (*run_kernel)();
char block_start, block_end, barrier[2];  // addresses for ThreadSanitizer to synchronise on
const void* opted_in_kernel;
int opted_in_bytes;

[[noreturn]] void fail(const char* what) {
  std::fprintf(stderr, "CUDA emulator: %s\n", what);
  std::abort();
}

void acquire(char* address) { if (__tsan_acquire) __tsan_acquire(address); }
void release(char* address) { if (__tsan_release) __tsan_release(address); }

void after_switch(void* fake_stack) {
  if (!__sanitizer_finish_switch_fiber) return;
  const bool from_scheduler = running != &scheduler;
  __sanitizer_finish_switch_fiber(fake_stack, from_scheduler ? &scheduler.stack : nullptr, from_scheduler ? &scheduler.stack_bytes : nullptr);
}

// Swapping contexts makes system calls, so only a fiber's first turn does that. GCC's own jumps are not intercepted.
[[gnu::noinline]] void resume(Fiber* fiber) {
  if (fiber->started) __builtin_longjmp(fiber->paused, 1);
  setcontext(&fiber->start);
}

void switch_to(Fiber* next) {
  constexpr unsigned kWithoutOrdering = 1;
  Fiber* self = running;
  void* fake_stack = nullptr;
  running = next;
  if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(&fake_stack, next->stack, next->stack_bytes);
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(next->in_tsan, kWithoutOrdering);
  self->started = true;
  if (!__builtin_setjmp(self->paused)) resume(next);
  after_switch(fake_stack);
}

void wait_as(Status status) {
  running->status = status;
  switch_to(&scheduler);
}

void serve_blocks() {
  after_switch(nullptr);
  while (true) {
    acquire(&block_start);
    run_kernel();
    release(&block_end);
    wait_as(kDone);
  }
}

void create(Fiber& fiber) {
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (stack == MAP_FAILED) fail("no memory for a stack");
  getcontext(&fiber.start);
  fiber.start.uc_stack = {stack, 0, kStackBytes};
  makecontext(&fiber.start, serve_blocks, 0);
  fiber.stack = stack, fiber.stack_bytes = kStackBytes;
  if (__tsan_create_fiber) fiber.in_tsan = __tsan_create_fiber(0);
}

int count(const Fiber* first, int threads, Status status) {
  int found = 0;
  for (int i = 0; i < threads; ++i) found += first[i].status == status;
  return found;
}

void run_warp(Fiber* lanes, int threads) {
  int at_shuffle;
  do {
    for (int lane = 0; lane < threads; ++lane) switch_to(lanes + lane);
    at_shuffle = count(lanes, threads, kAtShuffle);
    if (at_shuffle && at_shuffle != kWarp) fail("only part of a warp reached a shuffle");
  } while (at_shuffle);
}

void run_block(int threads, size_t shared_bytes) {
  std::memset(shared_memory, 0xff, shared_bytes);  // NaN in every float type
  for (Fiber* fiber = fibers; fiber < fibers + threads; ++fiber) {
    if (!fiber->stack) create(*fiber);
    fiber->status = kRunnable, fiber->barriers = fiber->shuffles = 0;
  }
  release(&block_start);
  int at_barrier;
  do {
    for (int first = 0; first < threads; first += kWarp) run_warp(fibers + first, std::min(kWarp, threads - first));
    at_barrier = count(fibers, threads, kAtBarrier);
    if (at_barrier && at_barrier != threads) fail("only part of a block reached __syncthreads");
  } while (at_barrier);
  acquire(&block_end);
}

}  // namespace

uint3 emulator::thread_index() { return running->index; }
uint3 emulator::block_index() { return block_at; }
dim3 emulator::block_size() { return block; }

void emulator::note_load(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes) fail("a misaligned load");
  emulator_state.loaded_bytes += bytes;
  emulator_state.widest_load = std::max<int64_t>(emulator_state.widest_load, bytes);
}

void __syncthreads() {
  char* address = barrier + running->barriers++ % 2;
  release(address);
  wait_as(kAtBarrier);
  acquire(address);
}

float __shfl_xor_sync(unsigned mask, float value, int lane_mask) {
  if (mask != ~0u || lane_mask >= kWarp) fail("only shuffles within a whole warp are emulated");
  const int turn = running->shuffles++ % 2;
  running->offered[turn] = value;
  wait_as(kAtShuffle);
  return fibers[(running - fibers) ^ lane_mask].offered[turn];
}

template <class AnyJob>
static cudaError_t launch(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  const dim3 grid = config->gridDim, block_size = config->blockDim;
  const size_t shared_bytes = config->dynamicSmemBytes;
  State& state = emulator_state;
  const int64_t threads = int64_t(block_size.x) * block_size.y * block_size.z;
  if (state.launch_error) return cudaError_t(state.launch_error);
  if (threads < 1 || threads > kMaxThreads || grid.x < 1 || grid.x > INT32_MAX || grid.y != 1 || grid.z != 1) return cudaErrorInvalidConfiguration;
  if (shared_bytes > size_t(function == opted_in_kernel ? opted_in_bytes : kDefaultSharedBytes)) return cudaErrorInvalidValue;
  ++state.launches, state.stream = reinterpret_cast<int64_t>(config->stream), state.kernel = reinterpret_cast<int64_t>(function);
  state.blocks = grid.x, state.block_rows = block_size.y, state.loaded_bytes = state.widest_load = 0;

  static void (*kernel)(AnyJob);
  static const AnyJob* job;
  kernel = reinterpret_cast<void (*)(AnyJob)>(function), job = static_cast<AnyJob*>(arguments[0]), block = block_size;
  run_kernel = [] { kernel(*job); };
  if (__tsan_get_current_fiber) scheduler.in_tsan = __tsan_get_current_fiber();
  if (__asan_poison_memory_region) {
    __asan_poison_memory_region(shared_memory, sizeof(shared_memory));
    __asan_unpoison_memory_region(shared_memory, shared_bytes);
  }
  for (unsigned i = 0; i < threads; ++i) fibers[i].index = {i % block.x, i / block.x % block.y, i / block.x / block.y};
  for (block_at = {}; block_at.x < grid.x; ++block_at.x) run_block(threads, shared_bytes);
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  return launch<Job>(config, function, arguments);
}

// A launch doesn't say what its kernel takes, so the build gives the backward's launches this name.
extern "C" cudaError_t launch_backward(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  return launch<sharded::NormBackward>(config, function, arguments);
}

cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  if (attribute == cudaDevAttrComputeCapabilityMajor) return *value = 9, cudaSuccess;
  *value = emulator_state.shared_limit;
  return attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || value > emulator_state.shared_limit) return cudaErrorInvalidValue;
  opted_in_kernel = function, opted_in_bytes = value;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInsufficientDriver ? "CUDA driver version is insufficient for CUDA runtime version" : "invalid launch";
}
