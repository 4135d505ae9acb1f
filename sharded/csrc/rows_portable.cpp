#include <cstring>

#include "rows.h"

namespace sharded {
namespace {
#include "rows_impl.h"
}

const RowKernels* portable_kernels() {
  static const RowKernels kernels{sum, norm, norm_backward};
  return &kernels;
}

}  // namespace sharded
