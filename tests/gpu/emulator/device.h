// What nvcc gives device code, for g++. It is included ahead of the kernel's source, which is compiled unchanged.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <cstring>

#undef __launch_bounds__
#define __launch_bounds__(...)

// These describe the thread that is running. They are calls, so that no value is kept across a switch of threads.
#define threadIdx emulator::thread_index()
#define blockIdx emulator::block_index()
#define blockDim emulator::block_size()

namespace emulator {
uint3 thread_index();
uint3 block_index();
dim3 block_size();
void note_load(const void* address, size_t bytes);
}  // namespace emulator

void __syncthreads();
float __shfl_xor_sync(unsigned mask, float value, int lane_mask);

inline float rsqrtf(float value) { return 1 / std::sqrt(value); }

template <class T>
T __ldca(const T* address) {
  emulator::note_load(address, sizeof(T));
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
T __ldcg(const T* address) {
  return __ldca(address);
}

template <class T>
T __ldcs(const T* address) {
  return __ldca(address);
}
