#pragma once
// Moves elements to shared memory, which holds them as floats or as T. Floats get there by asynchronous copies. Halves wait
// in a register between start_move() and finish_move().
constexpr bool ASYNC = sizeof(T) == 4;

// Moves a zero, and reads nothing, unless `real`.
template <class E> DEVICE void start_move(E* to, T& held, const T* from, bool real = true) {
  if constexpr (ASYNC) copy_async<4>(to, from, real ? 4 : 0);
  else held = real ? load(from) : T{};
}
DEVICE void commit_moves() {
  if constexpr (ASYNC) copy_commit();
}
DEVICE void await_moves() {
  if constexpr (ASYNC) copy_wait<0>();
}
template <class E> DEVICE void put(E* to, const T& value) {
  if constexpr (is_same<E, T>) *to = value;
  else *to = to_float(value);
}
template <class E> DEVICE void finish_move(E* to, const T& held) {
  if constexpr (!ASYNC) put(to, held);
}

// The same for an input element. With a prologue it always waits in registers, and the prologue runs as it is finished.
struct InputMove {
  T held;
  RawInput raw;

  // `place.t` counts along the padded row.
  template <class E> DEVICE void start(E* to, const Tensors& io, const Sizes& n, const X* from, Place place, bool real) {
    place.t = source_position(place.t, n.length);
    if constexpr (HAS_PROLOGUE) raw = RawInput::load_if(real, io, n, from, place);
    else start_move(to, held, (const T*)from, real);
  }
  template <class E> DEVICE void finish(E* to, const Prologue& prologue, bool real) const {
    if constexpr (HAS_PROLOGUE) put(to, after_prologue(prologue, raw, real));
    else finish_move(to, held);
  }
};

template <int VECTOR, int COUNT> DEVICE void read_floats(float (&to)[COUNT], const float* from) {
#pragma unroll
  for (int i = 0; i < COUNT; i += VECTOR) {
    const auto vector = bit_cast<Vec<float, VECTOR>>(*(const typename BitsOf<4 * VECTOR>::type*)(from + i));
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) to[i + j] = vector.at[j];
  }
}

template <int VECTOR, int COUNT> DEVICE void write_floats(float* to, const float (&from)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i += VECTOR) {
    Vec<float, VECTOR> vector;
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) vector.at[j] = from[i + j];
    *(Vec<float, VECTOR>*)(to + i) = vector;
  }
}
