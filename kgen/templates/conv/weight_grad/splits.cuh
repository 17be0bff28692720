#pragma once
// Split-K: the sum over batch and length is split among blocks. Each split writes float32 partial sums to scratch, first
// dw's and then dbias's. A second kernel adds them in a fixed order. A lone split writes the results itself, unless MIRRORED.
// The partial sums of dw lie as dw does. If BY_OCTETS, they lie as tensor cores hold them instead: eight plain channels
// are innermost, and fillers round a group's channels up to that.
// Needs sides.cuh, start.cuh and, if MIRRORED, mirror.cuh.

constexpr int LINE = 32;  // floats in a line of the cache
constexpr int L2_BYTES = 32 << 20;  // that an H100 keeps, roughly
constexpr i64 FILTER = (i64)SHIFTED_CHANNELS * KERNEL_AREA, PLAIN_OCTETS = (PLAIN_CHANNELS + 7) / 8;
constexpr i64 WEIGHTS = FILTER * GROUPS * (BY_OCTETS ? 8 * PLAIN_OCTETS : PLAIN_CHANNELS);  // partial sums, fillers included
constexpr i64 SUMS = WEIGHTS + (HAS_BIAS ? GROUPS * GROUP_OUT : 0), SPLIT_PITCH = (SUMS + LINE - 1) / LINE * LINE;

// The steps along the three axes of dw, and from one plain channel of a group to the next.
constexpr i64 FIRST_AXIS_STEP = (i64)MEMBERS * KERNEL_AREA;
constexpr int MEMBER_STEP = WEIGHTS_CHANNELS_LAST ? 1 : KERNEL_AREA, TAP_STEP = WEIGHTS_CHANNELS_LAST ? MEMBERS : 1;
constexpr i64 PLAIN_STEP = MIRRORED ? MEMBER_STEP : FIRST_AXIS_STEP;

// An offset in dw. `plain_channel` counts through all groups, `member` is a shifted channel within its group, and `tap` is
// row * KERNEL_SIZE + column.
DEVICE i64 weight_index(int plain_channel, int member, int tap) {
  auto offset = [](int first, int second, int third) { return first * FIRST_AXIS_STEP + (i64)second * MEMBER_STEP + (i64)third * TAP_STEP; };
  if constexpr (!MIRRORED) return offset(plain_channel, member, tap);
  else return offset(plain_channel / PLAIN_CHANNELS * SHIFTED_CHANNELS + member, plain_channel % PLAIN_CHANNELS, KERNEL_AREA - 1 - tap);
}

// The three coordinates of dw[index].
DEVICE Place weight_place(i64 index) {
  return {(int)(index / FIRST_AXIS_STEP), (int)(WEIGHTS_CHANNELS_LAST ? index % MEMBERS : index % FIRST_AXIS_STEP / KERNEL_AREA),
          (int)(WEIGHTS_CHANNELS_LAST ? index % FIRST_AXIS_STEP / MEMBERS : index % KERNEL_AREA)};
}

// The epilogue's result for dw[index], before it is rounded. Its operands are contiguous, whatever the layout of dw.
DEVICE float after_epilogue(const Tensors& io, i64 index, float sum) {
  const Place place = weight_place(index);
  const Epilogue row = Epilogue::for_row(io, place.item, place.channel);
  Words<Epilogue::OPERANDS> operands = {};
  Epilogue::for_each_operand(io, [&](auto operand) {
    using S = decltype(operand);
    operands.at[S::INDEX] = load_bits(S::IS_FULL && !WEIGHTS_CHANNELS_LAST ? operand.data + index : operand.at(place, MEMBERS, KERNEL_AREA));
  });
  return Epilogue::apply<1, 0>(&row, &sum, &operands).at[0].at[0];
}

// Where one split's sums go.
struct Destination {
  const Tensors& io;
  float* partial;  // this split's part of scratch, or null

  DEVICE Destination(const Tensors& io, u8* scratch, const Sizes& n, int split)
      : io(io), partial(MIRRORED || n.splits > 1 ? (float*)scratch + split * SPLIT_PITCH : nullptr) {
    await_without_branch();  // the launch before may have used the same memory
  }
  DEVICE void put_weight(i64 index, float sum) const {
    if (partial) partial[index] = sum;
    else io.dw[index] = from_float<Dw>(after_epilogue(io, index, sum));
  }
  // COUNT neighbours, from a multiple of COUNT on.
  template <int COUNT> DEVICE void put_weights(i64 index, const Floats<COUNT>& sums) const {
    if (partial) Run<float, COUNT>::rounded(sums.at).write(partial + index);
    else Run<Dw, COUNT>::rounded(each<COUNT>([&](int i) { return after_epilogue(io, index + i, sums.at[i]); }).at).store_inside(io.dw + index, 1, 0, COUNT);
  }
  DEVICE void put_bias(int channel, float sum) const {
    if (partial) partial[WEIGHTS + channel] = sum;
    else io.dbias[channel] = from_float<Dbias>(sum);
  }
};

// The offset in dw of partial sum `first + nth`, or -1 if that is a filler. `first` is a multiple of four.
DEVICE i64 index_from_octets(u64 first, int nth) {
  const u32 row = first / 8 % FILTER, octet = first / 8 / FILTER, channel = octet % PLAIN_OCTETS * 8 + first % 8 + nth;
  return channel < PLAIN_CHANNELS ? weight_index(octet / PLAIN_OCTETS * PLAIN_CHANNELS + channel, row / KERNEL_AREA, row % KERNEL_AREA) : -1;
}

// The value of dw[index], before it is rounded, given the sum of its splits.
DEVICE float final_weight(const Tensors& io, const Sizes& n, i64 index, float sum) {
#if MIRRORED
  const Place place = weight_place(index);
  if (sum != sum) sum = repaired_sum(io, n, place.item / GROUP_OUT * GROUP_IN + place.channel, place.item, KERNEL_AREA - 1 - place.t, sum);
#endif
  return HAS_EPILOGUE ? after_epilogue(io, index, sum) : sum;
}

// Each group of `n.finish_ways` threads adds up four neighbouring outputs, and shares their splits round-robin.
template <int THREADS> DEVICE void add_splits(const Tensors& io, float* partial, const Sizes& n) {
  using Four = Vec<float, 4>;
  constexpr int BATCH = 8;
  const int thread = threadIdx.x, way = thread / n.finish_width, width = n.finish_width;
  const i64 first = ((i64)blockIdx.x * width + (thread - way * width)) * 4;
  Four sum = {};
  auto add = [&](const Four& part) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum.at[i] += part.at[i];
  };
  for (int start = way; start < n.splits && first < SUMS; start += BATCH * n.finish_ways) {
    Four parts[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int split = start + i * n.finish_ways;
      parts[i] = split < n.splits ? *(const Four*)(partial + split * SPLIT_PITCH + first) : Four{};
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) add(parts[i]);
  }
  // Where the inputs overflow L2, the next kernel's would push the partial sums out to memory. Eight threads share a line.
  if (input_bytes(io, n) > L2_BYTES && width >= 8 && first / LINE * LINE < SUMS) {
    __syncwarp(0xFFu << thread % 32 / 8 * 8);
#pragma unroll 1
    for (int split = way + thread % 8 * n.finish_ways; split < n.splits; split += 8 * n.finish_ways)
      discard_line(partial + split * SPLIT_PITCH + first / LINE * LINE);
  }
  if (n.finish_ways > 1) {
    Four* sums = (Four*)shared_memory();
    sums[thread] = sum;
    __syncthreads();
    if (way > 0) return;
#pragma unroll 8
    for (int other = width; other < THREADS; other += width) add(sums[thread + other]);
  }
  if (first + 4 <= WEIGHTS && !BY_OCTETS && Run<Dw, 4>::is_aligned(io.dw)) {
    Run<Dw, 4>::rounded(each<4>([&](int i) { return final_weight(io, n, first + i, sum.at[i]); }).at).write(io.dw + first);
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (first + i < WEIGHTS) {
      if (const i64 index = BY_OCTETS ? index_from_octets(first, i) : first + i; index >= 0) io.dw[index] = from_float<Dw>(final_weight(io, n, index, sum.at[i]));
    } else if (first + i < SUMS) {
      io.dbias[first + i - WEIGHTS] = from_float<Dbias>(sum.at[i]);
    }
  }
}
