#pragma once
// How the helper warps move a panel to shared memory. Grains of at least 4 aligned bytes are asynchronous copies, and any
// prologue runs on them once they have landed. The rest go through registers: 16-bit elements that are not aligned or must
// be transposed, and an x that is not of type T or whose prologue has an operand that varies along the plane.
// Needs panels.cuh.

constexpr int HELPER_WARPS = HELPERS / 32;

DEVICE constexpr int at_most(int value, int limit) { return value < limit ? value : limit; }
DEVICE constexpr int parts_of(int total, int part) { return (total + part - 1) / part; }
DEVICE constexpr int power_of_two_from(int least) { return least <= 1 ? 1 : 2 * power_of_two_from((least + 1) / 2); }

// Deals a panel's grains to the warps in tasks. In a task, a thread takes at most MOST grains: ROUNDS of each of PASSES slots.
// A grain of features may also span SLOTS slots.
template <class Panel, int GRAIN, int MOST, bool COPIED, int SLOTS = 1> struct Walk {
  using E = typename Panel::E;
  static constexpr int GRAIN_FEATURES = Panel::ACROSS ? GRAIN : 1, GRAIN_SLOTS = SLOTS * GRAIN / GRAIN_FEATURES;
  static constexpr int GRAINS = parts_of(Panel::WIDTH, GRAIN_FEATURES), LINE_LANES = at_most(8 * UNIT / GRAIN, 32);
  // Neighbouring lanes take up to 128 bytes that are contiguous in global memory. Unfolded runs are short, and overlap.
  static constexpr int FEATURE_LANES = Panel::LANES_ACROSS ? at_most(power_of_two_from(GRAINS), Panel::UNFOLDS ? 4 : LINE_LANES)
                                                           : Panel::SWIZZLED ? 32 / LINE_LANES : 1;
  static constexpr int SLOT_LANES = 32 / FEATURE_LANES, ALL_ROUNDS = parts_of(GRAINS, FEATURE_LANES);
  static constexpr int ALL_PASSES = Panel::SHEETS * parts_of(Panel::SLOTS, SLOT_LANES * GRAIN_SLOTS);
  // Finding its origins is much of a task's time, so copies are cut into no more tasks than half of the warps can take.
  static constexpr int LIMIT = at_most(MOST, parts_of(ALL_ROUNDS * ALL_PASSES, COPIED ? HELPER_WARPS / 2 : HELPER_WARPS));
  static constexpr int PARTS = parts_of(ALL_ROUNDS, LIMIT), ROUNDS = parts_of(ALL_ROUNDS, PARTS);
  static constexpr int PASSES = Panel::LANES_ACROSS ? at_most(LIMIT / ROUNDS, FEATURE_LANES) : 1;
  static constexpr int TASK_SLOTS = PASSES * SLOT_LANES * GRAIN_SLOTS, COUNT = PASSES * ROUNDS;

  // A small task is repeated for several sheets, which share most of the work of finding their origins.
  static constexpr int TASK_SHEETS = COPIED ? at_most(LIMIT / COUNT, 4) : 1, SHEET_PARTS = parts_of(Panel::SHEETS, TASK_SHEETS);

  const Panel& panel;
  int sheet, first_slot, first_feature;  // this thread's
  int slots_left, features_left;  // from those on
  Origin<E> origins[PASSES];

  // With several passes, each lane finds the origin of one slot, and the lanes that need it get it by a shuffle.
  DEVICE Walk(const Panel& panel, u32 task, int sheet) : panel(panel), sheet(sheet) {
    const u32 lane = threadIdx.x % 32, slot_lane = Panel::LANES_ACROSS ? lane / FEATURE_LANES : lane % SLOT_LANES;
    const u32 feature_lane = Panel::LANES_ACROSS ? lane % FEATURE_LANES : lane / SLOT_LANES;
    const int start = task / (PARTS * SHEET_PARTS) * TASK_SLOTS;
    first_slot = start + slot_lane * GRAIN_SLOTS;
    first_feature = (task % PARTS * (ROUNDS * FEATURE_LANES) + feature_lane) * GRAIN_FEATURES;
    slots_left = opaque(panel.slots() - first_slot), features_left = opaque(panel.features() - first_feature);
    const Origin<E> own = panel.origin(sheet, PASSES > 1 ? start + lane : first_slot);
    const u32 real_slots = PASSES > 1 ? __ballot_sync(~0u, own.real) >> slot_lane : own.real;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      origins[pass] = panel.first_element(PASSES > 1 ? shuffled(own, pass * SLOT_LANES + slot_lane) : own, first_feature);
      origins[pass].address = opaque(origins[pass].address);
      origins[pass].real = real_slots & 1u << pass * SLOT_LANES;
    }
  }
  static DEVICE Origin<E> shuffled(Origin<E> origin, int lane) {
    origin.address = (const E*)__shfl_sync(~0u, (u64)origin.address, lane);
    if constexpr (Panel::UNFOLDS) origin.column = __shfl_sync(~0u, origin.column, lane);
    if constexpr (Panel::Source::TAKES_PROLOGUE && (Prologue::BY_ITEM || Prologue::OPERANDS > 0))
      origin.place.item = __shfl_sync(~0u, origin.place.item, lane);
    if constexpr (Panel::Source::TAKES_PROLOGUE && Prologue::OPERANDS > 0) origin.place.t = __shfl_sync(~0u, origin.place.t, lane);
    return origin;
  }

  // These describe the thread's ith grain. Features that are not real need no value, as their sums are not stored.
  static DEVICE int slots_on(int i) { return i / ROUNDS * SLOT_LANES; }
  static DEVICE int features_on(int i) { return i % ROUNDS * (FEATURE_LANES * GRAIN_FEATURES); }
  DEVICE bool has_feature(int i, int element = 0) const { return features_on(i) + element < features_left; }
  DEVICE bool is_wanted(int i) const { return (slots_on(i) < slots_left) & has_feature(i); }
  DEVICE T* destination(int i, int slot = 0) const {
    const int slots = slots_on(i) % Panel::SLOT_PERIOD, features = features_on(i) % Panel::FEATURE_PERIOD;
    return opaque_shared(panel.start + Panel::offset(sheet, first_slot + slots + slot, first_feature + features)) +
           Panel::offset(0, slots_on(i) - slots, features_on(i) - features);
  }
  // A grain's elements share their origin if they are slots.
  DEVICE Origin<E> origin(int i, int element = 0) const {
    return panel.template element<COPIED && (GRAIN > 1)>(origins[i / ROUNDS], first_feature, features_on(i) + (Panel::ACROSS ? element : 0));
  }

  template <class Visit> static DEVICE void for_each_task(const Panel& panel, int warp, Visit visit) {
    const u32 tasks = (u32)(panel.slots() + TASK_SLOTS - 1) / TASK_SLOTS * (PARTS * SHEET_PARTS);
#pragma unroll 1
    for (u32 task = warp; task < tasks; task += HELPER_WARPS) {
      const int first_sheet = task / PARTS % SHEET_PARTS * TASK_SHEETS;
#pragma unroll
      for (int i = 0; i < at_most(TASK_SHEETS, Panel::SHEETS); ++i)
        if (Panel::SHEETS % TASK_SHEETS == 0 || first_sheet + i < Panel::SHEETS) visit(Walk(panel, task, first_sheet + i));
    }
  }
};

template <int GRAIN, class Panel> using CopyWalk = Walk<Panel, GRAIN, Panel::LANES_ACROSS && GRAIN == UNIT ? 8 : Panel::LANES_ACROSS ? 16 : 32, true>;

template <int GRAIN, class Panel> DEVICE void copy_grains(const Panel& panel, int warp) {
  CopyWalk<GRAIN, Panel>::for_each_task(panel, warp, [&](const auto& walk) {
#pragma unroll
    for (int i = 0; i < CopyWalk<GRAIN, Panel>::COUNT; ++i) {
      const auto from = walk.origin(i);
      copy_async_if<GRAIN * sizeof(T)>(walk.is_wanted(i), walk.destination(i), from.address, from.real);
    }
  });
}

// What the gradient multiplies in place of a grain's raw values: the prologue's results, or zeros where they are not real.
template <int GRAIN, class GrainWalk, class IsReal>
DEVICE Run<T, GRAIN> through_prologue(const GrainWalk& walk, int i, const Tensors& io, const float* values,
                                      const Words<Prologue::OPERANDS>* operands, IsReal is_real) {
  Prologue rows[GRAIN];
  // The channel seems to depend on the slot. Else the operands of all rounds would be loaded before the loop, and spilled.
  const int zero = GrainWalk::ROUNDS > 1 ? (u32)opaque(walk.first_slot) >> 30 : 0;
#pragma unroll
  for (int e = 0; e < GRAIN; ++e) {
    const Place place = walk.origin(i, e).place;
    rows[e] = Prologue::for_row(io, place.item, min(place.channel + zero, GROUPS * GROUP_IN - 1));
  }
  const auto results = Prologue::apply<GRAIN, 1>(rows, values, operands);
  return Run<T, GRAIN>::rounded(each<GRAIN>([&](int e) { return is_real(e) ? results.at[0].at[e] : 0.0f; }).at);
}

// Each thread runs the prologue on the grains that it has copied itself, so it needs no barrier.
template <int GRAIN, class Panel> DEVICE void rewrite_grains(const Panel& panel, const Tensors& io, int warp) {
  using Copies = CopyWalk<GRAIN, Panel>;
  Copies::for_each_task(panel, warp, [&](const Copies& walk) {
#pragma unroll
    for (int nth = 0; nth < Copies::COUNT; ++nth) {
      const int i = nth % Copies::PASSES * Copies::ROUNDS + nth / Copies::PASSES;  // one channel's operands at a time
      const bool wanted = walk.is_wanted(i) & walk.origin(i).real;
      T* grain = walk.destination(i);
      const auto raw = wanted ? Run<T, GRAIN>::read(grain) : Run<T, GRAIN>{};
      const auto values = each<GRAIN>([&](int e) { return raw.value(e); });
      const Words<Prologue::OPERANDS> none[GRAIN] = {};
      const auto results = through_prologue<GRAIN>(walk, i, io, values.at, none, [](int) { return true; });
      if (wanted) results.write(grain);
    }
  });
}

// Loads each element by itself. All of a task's loads start before the first is used.
template <class Panel> DEVICE void load_grains(const Panel& panel, const Tensors& io, int warp) {
  constexpr bool TAKES_PROLOGUE = Panel::Source::TAKES_PROLOGUE;
  constexpr int GRAIN = Panel::ACROSS ? UNIT : 1, LOADS = GRAIN * (TAKES_PROLOGUE ? 1 + Prologue::OPERANDS : 1);
  using LoadWalk = Walk<Panel, GRAIN, (LOADS_IN_FLIGHT > LOADS ? LOADS_IN_FLIGHT / LOADS : 1), false>;
  constexpr bool WHOLE_GRAINS = (Panel::Source::IS_SHIFTED ? FEATURES : PLAIN_CHANNELS) % GRAIN == 0;
  LoadWalk::for_each_task(panel, warp, [&](const LoadWalk& walk) {
    auto is_real = [&](int i, int e) { return walk.origin(i, e).real & walk.has_feature(i, WHOLE_GRAINS ? 0 : e); };
    u32 bits[LoadWalk::COUNT][GRAIN];
    Words<Prologue::OPERANDS> operands[LoadWalk::COUNT][GRAIN] = {};
#pragma unroll
    for (int i = 0; i < LoadWalk::COUNT; ++i)
#pragma unroll
      for (int e = 0; e < GRAIN; ++e) {
        const auto from = walk.origin(i, e);
        load_or_zero(is_real(i, e), &bits[i][e], (const typename BitsOf<sizeof(*from.address)>::type*)from.address);
        if constexpr (TAKES_PROLOGUE)
          if (is_real(i, e)) operands[i][e] = load_prologue_operands(io, panel.side.n, from.address, from.place);
      }
#pragma unroll
    for (int i = 0; i < LoadWalk::COUNT; ++i) {
      Run<T, GRAIN> grain = {};
      if constexpr (TAKES_PROLOGUE) {
        const auto values = each<GRAIN>([&](int e) { return bits_to_float<X>(bits[i][e]); });
        grain = through_prologue<GRAIN>(walk, i, io, values.at, operands[i], [&](int e) { return is_real(i, e); });
      } else {
#pragma unroll
        for (int e = 0; e < GRAIN; e += 1 + HALF)
          grain.words[e >> HALF] = HALF && GRAIN > 1 ? __byte_perm(bits[i][e], bits[i][(e + 1) % GRAIN], 0x5410) : bits[i][e];
      }
      T* to = walk.destination(i);
      if (walk.is_wanted(i)) grain.write(to);
    }
  });
}

// The same for a box that `has_pairs`, with half as many loads.
template <class Panel> DEVICE void load_pairs(const Panel& panel, const Tensors& io, int warp) {
  using PairWalk = Walk<Panel, UNIT, LOADS_IN_FLIGHT / UNIT, false, 2>;
  PairWalk::for_each_task(panel, warp, [&](const PairWalk& walk) {
    u32 pairs[PairWalk::COUNT][UNIT];
#pragma unroll
    for (int i = 0; i < PairWalk::COUNT * UNIT; ++i) {
      const auto from = walk.origin(i / UNIT, i % UNIT);
      load_or_zero(from.real & walk.has_feature(i / UNIT, FEATURES % UNIT ? i % UNIT : 0), &pairs[i / UNIT][i % UNIT], (const u32*)from.address);
    }
#pragma unroll
    for (int i = 0; i < 2 * PairWalk::COUNT; ++i) {
      const u32* words = pairs[i / 2];
      Run<T, UNIT> grain;
      if constexpr (Panel::Source::TAKES_PROLOGUE) {
        const auto values = each<UNIT>([&](int e) { return word_float<T>(words + e, i % 2); });
        const Words<Prologue::OPERANDS> none[UNIT] = {};
        grain = through_prologue<UNIT>(walk, i / 2, io, values.at, none, [&](int) { return walk.origin(0).real; });
      } else {
#pragma unroll
        for (int w = 0; w < 4; ++w) grain.words[w] = __byte_perm(words[2 * w], words[2 * w + 1], i % 2 ? 0x7632 : 0x5410);
      }
      T* to = walk.destination(i / 2, i % 2);
      if (walk.is_wanted(i / 2)) grain.write(to);
    }
  });
}

template <int N> struct Grain { static constexpr int SIZE = N; };
template <class Panel> constexpr bool MAY_COPY = !Panel::Source::TAKES_PROLOGUE || (is_same<X, T> && Prologue::OPERANDS == 0);

// Calls visit(Grain<N>) for the widest grain that copies can move, and returns false if there is none.
// Across features, an input that is not aligned for the widest is rare, so only single elements are tried next.
template <class Panel, int GRAIN = Panel::MAX_GRAIN, class Visit> DEVICE bool with_copied_grain(const Panel& panel, Visit visit) {
  if constexpr (!MAY_COPY<Panel> || GRAIN * sizeof(T) < 4) {
    return false;
  } else if constexpr (GRAIN == 1) {
    return visit(Grain<1>{}), true;
  } else {
    if (panel.alignment() % GRAIN == 0) return visit(Grain<GRAIN>{}), true;
    return with_copied_grain<Panel, Panel::ACROSS ? 1 : GRAIN / 2>(panel, visit);
  }
}

template <class Panel> DEVICE void start_panel(const Panel& panel, const Tensors& io, int warp) {
  if (with_copied_grain(panel, [&](auto grain) { copy_grains<decltype(grain)::SIZE>(panel, warp); })) return;
  if constexpr (PAIRED && Panel::Source::IS_SHIFTED)
    if (panel.has_pairs()) return load_pairs(panel, io, warp);
  if constexpr (HALF || !MAY_COPY<Panel>) load_grains(panel, io, warp);
}

// Call it once the thread's own copies have landed.
template <class Panel> DEVICE void finish_panel(const Panel& panel, const Tensors& io, int warp) {
  if constexpr (Panel::Source::TAKES_PROLOGUE) with_copied_grain(panel, [&](auto grain) { rewrite_grains<decltype(grain)::SIZE>(panel, io, warp); });
}
