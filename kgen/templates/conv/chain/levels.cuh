#pragma once
// One row of a chain at each level: level 0 is the input after its expression, and level N is the output of stage N
// after its expression. Needs Stage, Expression0, Tensors, X and X_RUN.
//
// A level gives its values in two ways. `run` is for a whole warp in the row's interior: each lane holds a run of
// neighbouring values, and takes the rest of its window from the next lanes by shuffles. So no value is computed twice
// within a warp. `at` is for one thread and any position: it follows the padding, and recomputes whatever it reads.

DEVICE const X* input_row(const Tensors& io, const Sizes& n, int item, int channel) {
  return io.x + item * n.x_batch_stride + channel * n.x_pitch;
}

template <int N, class Expression> DEVICE Floats<N> apply(const Expression& expression, const Floats<N>& values) {
  return Expression::template apply<N, 0>(&expression, values.at, nullptr).at[0];
}

template <int NUMBER> struct Level {
  using S = Stage<NUMBER>;
  Level<NUMBER - 1> input;
  typename S::Expression expression;
  const T* weight;
  float filter[S::KERNEL_SIZE], bias;
  int length;

  DEVICE Level(const Tensors& io, const Sizes& n, int item, int channel)
      : input(io, n, item, channel), expression(S::Expression::for_row(io, item, channel)) {
    weight = S::weight(io) + (S::SHARED_FILTER ? 0 : (i64)channel * S::KERNEL_SIZE);
#pragma unroll
    for (int k = 0; k < S::KERNEL_SIZE; ++k) filter[k] = to_float(load(weight + k));
    bias = S::HAS_BIAS ? to_float(load(S::bias(io) + channel)) : 0.0f;
    const int padded = input.length + S::PADDING + S::RIGHT_PADDING, reach = S::DILATION * (S::KERNEL_SIZE - 1);
    length = (S::TRANSPOSED ? (padded - 1) * S::STRIDE + reach : (padded - reach - 1) / S::STRIDE) + 1 - S::CROP - S::RIGHT_CROP;
  }

  DEVICE Floats<S::RUN> run(const Floats<X_RUN>& x) const {
    const auto own = input.run(x);
    constexpr int OWN = sizeof(own.at) / sizeof(float);
    const auto window = each<S::WINDOW>([&](int i) { return i < OWN ? own.at[i % OWN] : __shfl_down_sync(~0u, own.at[i % OWN], i / OWN); });
    return apply(expression, each<S::RUN>([&](int j) {
      float sum = bias;
#pragma unroll
      for (int k = 0; k < S::KERNEL_SIZE; ++k) {
        const int spread = S::SKIP + j - k * S::DILATION;
        if constexpr (!S::TRANSPOSED) sum = fmaf(filter[k], window.at[S::SKIP + j * S::STRIDE + k * S::DILATION], sum);
        else if (spread % S::STRIDE == 0) sum = fmaf(filter[k], window.at[spread / S::STRIDE], sum);
      }
      return sum;
    }));
  }

  DEVICE float at(int t) const {
    const int uncropped = t + S::CROP;
    int first_tap = S::TRANSPOSED ? S::KERNEL_SIZE : 0;  // a transposed stage's output meets only every PHASES-th tap
#pragma unroll
    for (int k = 0; k < S::PHASES; ++k)
      if (S::TRANSPOSED && (uncropped - k * S::DILATION) % S::STRIDE == 0) first_tap = k;
    float sum = bias;
#pragma unroll(NUMBER == 1 ? 8 : 1)  // so that several loads of x are in flight
    for (int i = 0; i < S::TAPS; ++i) {
      const int k = first_tap + i * S::PHASES;
      const int padded = S::TRANSPOSED ? (uncropped - k * S::DILATION) / S::STRIDE : uncropped * S::STRIDE + k * S::DILATION;
      const int source = padded_position<S::PADDING_MODE, S::PADDING, S::RIGHT_PADDING>(padded - S::PADDING, input.length);
      const float tap = to_float(load(weight + min(k, S::KERNEL_SIZE - 1))), value = input.at(max(source, 0));
      if (k < S::KERNEL_SIZE && source >= 0) sum = fmaf(tap, value, sum);
    }
    return apply(expression, Floats<1>{sum}).at[0];
  }
};

template <> struct Level<0> {
  const X* row;
  Expression0 expression;
  int length;

  DEVICE Level(const Tensors& io, const Sizes& n, int item, int channel)
      : row(input_row(io, n, item, channel)), expression(Expression0::for_row(io, item, channel)), length(n.length) {}
  DEVICE Floats<X_RUN> run(const Floats<X_RUN>& x) const { return apply(expression, x); }
  DEVICE float at(int t) const { return apply(expression, Floats<1>{to_float(load(row + t))}).at[0]; }
};
