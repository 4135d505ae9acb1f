#include <cstring>

#include "rows.h"

#ifdef __x86_64__
#include <immintrin.h>

#define SHARDED_AVX2

namespace sharded {
namespace {
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c,fma"))), apply_to = function)
#include "rows_impl.h"
#pragma clang attribute pop
#else
#pragma GCC push_options
#pragma GCC target("avx2,f16c,fma")
#include "rows_impl.h"
#pragma GCC pop_options
#endif
}  // namespace

const RowKernels* avx2_kernels() {
  static const RowKernels kernels{sum, norm, norm_backward};
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &kernels : nullptr;  // those imply F16C
}

}  // namespace sharded

#else
const sharded::RowKernels* sharded::avx2_kernels() { return nullptr; }
#endif
