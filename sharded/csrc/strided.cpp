#include "strided.h"

#include <cstdlib>
#include <cstring>
#include <type_traits>

#ifdef __x86_64__
// GCC 12 warns of the lanes that its own AVX-512 intrinsics leave undefined.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#endif

#define SHARDED_PRAGMA(...) _Pragma(#__VA_ARGS__)
#ifdef __clang__
#define SHARDED_BEGIN_TARGET(features) SHARDED_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define SHARDED_END_TARGET SHARDED_PRAGMA(clang attribute pop)
#else
#define SHARDED_BEGIN_TARGET(features) SHARDED_PRAGMA(GCC push_options) SHARDED_PRAGMA(GCC target(features))
#define SHARDED_END_TARGET SHARDED_PRAGMA(GCC pop_options)
#endif

namespace sharded {
namespace {

namespace portable {
#define SHARDED_BITS 128
#include "strided_impl.h"
#undef SHARDED_BITS
}  // namespace portable

#ifdef __x86_64__
#define SHARDED_AVX2

namespace avx2 {
#define SHARDED_BITS 256
SHARDED_BEGIN_TARGET("avx2,f16c,fma")
#include "strided_impl.h"
SHARDED_END_TARGET
#undef SHARDED_BITS
}  // namespace avx2

namespace avx512 {
#define SHARDED_BITS 512
SHARDED_BEGIN_TARGET("avx2,f16c,fma,avx512f,avx512bw,avx512dq,avx512vl")
#include "strided_impl.h"
SHARDED_END_TARGET
#undef SHARDED_BITS
}  // namespace avx512
#endif

}  // namespace

const StridedKernels* strided_kernels([[maybe_unused]] int most_bits) {
#ifdef __x86_64__
  const char* torchs_limit = std::getenv("ATEN_CPU_CAPABILITY");
  if (torchs_limit && std::strcmp(torchs_limit, "avx512")) most_bits = std::min(most_bits, 256);
  // Every processor with AVX-512's BW has its DQ and VL too.
  if (most_bits >= 512 && __builtin_cpu_supports("avx512bw")) return &avx512::kKernels;
  if (most_bits >= 256 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return &avx2::kKernels;
#endif
  return &portable::kKernels;
}

}  // namespace sharded
