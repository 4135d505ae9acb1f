#include <cstring>

#include "rows.h"

namespace sharded {
namespace {
#include "rows_impl.h"
}

const RowKernels* portable_kernels() {
  static const RowKernels kernels{"portable", sum, norm, norm_backward, linear};
  return &kernels;
}

}  // namespace sharded
