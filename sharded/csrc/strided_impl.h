// The bodies of StridedKernels. Included inside a namespace, once for each instruction set.
#include "vectors.h"
// These two need the first.
#include "attention_impl.h"
#include "pointwise_impl.h"

constexpr StridedKernels kKernels{pointwise, mean, attention};
