#pragma once
#include "conv/epilogue.cuh"

// Runs the epilogue on COUNT neighbouring channels, or else positions, and stores them if `real`, as aligned vectors. `to`
// is the first result's address. Only the stores are conditional: a branch around each output would keep outputs from
// interleaving.
template <int COUNT, bool ACROSS_CHANNELS = true>
DEVICE void store_vectors_if(bool real, const Tensors& io, Y* to, const float* sums, const Epilogue* epilogues, const EpilogueOperands* operands) {
  const auto results = Epilogue::apply<COUNT, ACROSS_CHANNELS>(epilogues, sums, operands);
  for_each_result(io, [&](auto result) {
    using E = ElementOf<decltype(result)>;
    Run<E, COUNT>::rounded(results.at[result.INDEX].at).write_if(real, result.INDEX == 0 ? (E*)to : result.data + (to - io.y));
  });
}
