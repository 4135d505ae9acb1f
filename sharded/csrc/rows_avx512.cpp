#include <cstring>

#include "rows.h"

#ifdef __x86_64__
#include <immintrin.h>

#define SHARDED_AVX512

namespace sharded {
namespace {
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw"))), apply_to = function)
#include "lanes.h"
#include "product_impl.h"
#pragma clang attribute pop
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw")
#include "lanes.h"
#include "product_impl.h"
#pragma GCC pop_options
#endif
}  // namespace

void linear_avx512(DType dtype, const Linear& op, int64_t first) { linear(dtype, op, first); }

}  // namespace sharded
#endif
