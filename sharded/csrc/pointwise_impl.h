// Elementwise formulas and the mean of a row. Included by strided_impl.h.

// Cephes' tanhf.
SHARDED_INLINE Vector hyperbolic_tangent(Vector x) {
  const Vector size = magnitude(x), square = x * x;
  const Vector series =
      polynomial(square, -5.70498872745e-3f, 2.06390887954e-2f, -5.37397155531e-2f, 1.33314422036e-1f, -3.33332819422e-1f);
  const Vector positive = size < 0.625f ? multiply_add(series * square, size, size) : 1.f - 2.f / (exponential(size + size) + 1.f);
  return (Vector)((Bits)positive | ((Bits)x & 0x80000000));
}

// The normal distribution's, from a Chebyshev fit of erfc with a relative error of 1.2e-7.
SHARDED_INLINE Vector probability_below(Vector x) {
  const Vector t = 1.f / multiply_add(magnitude(x), all(0.35355339f), all(1));
  const Vector fit = polynomial(t, 0.17087277f, -0.82215223f, 1.48851587f, -1.13520398f, 0.27886807f, -0.18628806f, 0.09678418f,
                                0.37409196f, 1.00002368f, -1.26551223f);
  const Vector tail = 0.5f * t * exponential(multiply_add(x, -0.5f * x, fit));
  return x < 0.f ? tail : 1.f - tail;
}

template <Formula kFormula>
SHARDED_INLINE Vector evaluate(Vector a, Vector b) {
  switch (kFormula) {
    case kCopy: return a;
    case kNeg: return -a;
    case kSquare: return a * a;
    case kRsqrt: return 1.f / square_root(a);
    case kSigmoid: return 1.f / (1.f + exponential(-a));
    case kTanh: return hyperbolic_tangent(a);
    case kSilu: return a / (1.f + exponential(-a));
    case kGelu: return a * probability_below(a);
    case kGeluTanh: return a / (1.f + exponential(a * polynomial(a * a, -0.0713548163f, -1.5957691216f)));  // tanh as a sigmoid
    case kRelu: return larger(Vector{}, a);
    case kAdd: return a + b;
    case kSub: return a - b;
    case kMul: return a * b;
    case kDiv: return a / b;
  }
}

// Dtypes and strides are tested in the loop. Those branches are predicted, and a loop for each mix would be 27 times the code.
template <Formula kFormula>
void pointwise_with(const Pointwise& op, int64_t first, int64_t last) {
  constexpr bool kBinary = kFormula >= kAdd;
  const Grid::Dim along = op.grid.dims[0];
  const DType out_dtype = op.dtypes[0], a_dtype = op.dtypes[1], b_dtype = op.dtypes[2];
  const int64_t out_step = along.strides[0], a_step = along.strides[1], b_step = along.strides[2];
  Cursor cursor(op.grid, first ? first / along.size : 0);
  for (int64_t at = first ? first % along.size : 0, left = last - first; left; at = 0, cursor.next_row()) {
    char *const out = cursor.at[0], *const a = cursor.at[1], *const b = cursor.at[2];
    const Vector same_a = a_step ? Vector{} : all(load_element(a_dtype, a));
    const Vector same_b = !kBinary || b_step ? Vector{} : all(b ? load_element(b_dtype, b) : op.number);
    const int64_t end = at + left < along.size ? at + left : along.size;
    for (left -= end - at; at < end; at += kWidth) {
      const int count = lanes_for(end - at);
      const Vector x = a_step ? load_strided(a_dtype, a + at * a_step, a_step, count) : same_a;
      const Vector y = kBinary && b_step ? load_strided(b_dtype, b + at * b_step, b_step, count) : same_b;
      store_strided(out_dtype, out + at * out_step, out_step, count, evaluate<kFormula>(x, y));
    }
  }
}

void pointwise(const Pointwise& op, int64_t first, int64_t last) {
  static constexpr decltype(&pointwise) kByFormula[] = {
      pointwise_with<kCopy>, pointwise_with<kNeg>,  pointwise_with<kSquare>, pointwise_with<kRsqrt>,    pointwise_with<kSigmoid>,
      pointwise_with<kTanh>, pointwise_with<kSilu>, pointwise_with<kGelu>,   pointwise_with<kGeluTanh>, pointwise_with<kRelu>,
      pointwise_with<kAdd>,  pointwise_with<kSub>,  pointwise_with<kMul>,    pointwise_with<kDiv>};
  kByFormula[op.formula](op, first, last);
}

void mean(const Pointwise& op, int64_t row) {
  constexpr int64_t kBlock = 32 * kWidth;  // blocks are totalled in fp64, so that long rows lose no accuracy
  const Cursor cursor(op.grid, row);
  const int64_t size = op.grid.dims[0].size, step = op.grid.dims[0].strides[1];
  double total = 0;
  for (int64_t first = 0; first < size; first += kBlock) {
    Vector sums = {};
    for (int64_t at = first; at < size && at < first + kBlock; at += kWidth) {
      sums += load_strided(op.dtypes[1], cursor.at[1] + at * step, step, lanes_for(size - at));
    }
    for (int lane = 0; lane < kWidth; ++lane) total += sums[lane];
  }
  scatter(op.dtypes[0], cursor.at[0], 0, 1, all(total / size));
}
