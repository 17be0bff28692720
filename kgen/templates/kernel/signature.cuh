#pragma once
// What the parameters of a user's kernel are, for static assertions.
namespace kgen {
template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class E> constexpr bool is_real = same<E, float> || same<E, double>;
template <class E> constexpr bool is_wide = same<E, long long> || same<E, unsigned long long> || same<E, long> ||
                                            same<E, unsigned long>;

// Whether a pointer to P may stand for elements of type E. Bytes, void and vectors of whole elements may.
template <class P, class E> __device__ constexpr bool covers() {
  if constexpr (same<P, void> || same<E, char>) return true;
  else if constexpr (is_real<P>) return same<P, E>;
  else if constexpr (is_wide<P> || same<P, int> || same<P, unsigned>) return sizeof(P) == sizeof(E);
  else return sizeof(P) == 1 || sizeof(P) % sizeof(E) == 0;
}

template <class P> struct Kind {
  static constexpr bool is_long = is_wide<P>, is_float = same<P, float>;
  template <class E> static constexpr bool points_to = false;
};
template <class P> struct Kind<P*> {
  static constexpr bool is_long = false, is_float = false;
  template <class E> static constexpr bool points_to = covers<P, E>();
};
template <class P> struct Kind<const P*> : Kind<P*> {};

template <int I, class... P> struct Nth { using type = void; };
template <int I, class First, class... Rest> struct Nth<I, First, Rest...> : Nth<I - 1, Rest...> {};
template <class First, class... Rest> struct Nth<0, First, Rest...> { using type = First; };

template <class F> struct Signature;
template <class... P> struct Signature<void(P...)> {
  static constexpr int count = sizeof...(P);
  template <int I> using Parameter = Kind<typename Nth<I, P...>::type>;
};
}  // namespace kgen
