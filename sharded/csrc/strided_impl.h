// The bodies of StridedKernels. Included inside a namespace, once for each instruction set.
#include "vectors.h"
// These need the first.
#include "attention_impl.h"
#include "formats_impl.h"
#include "pointwise_impl.h"
#include "product_impl.h"

constexpr const char* kName = SHARDED_BITS == 512 ? "avx512" : SHARDED_BITS == 256 ? "avx2" : "portable";
constexpr StridedKernels kKernels{kName, pointwise, mean, attention, linear, unpack};
