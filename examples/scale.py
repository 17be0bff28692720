"""The smallest kernel: multiplies a tensor by a constant. With no GPU, run it with KGEN_EMULATE=1."""

import torch

import kgen

SOURCE = """
extern "C" __global__ void kernel(const {{ T }}* x, {{ T }}* y, long long count) {
  const long long first = blockIdx.x * {{ threads * unroll }}LL + threadIdx.x;
#pragma unroll
  for (int step = 0; step < {{ unroll }}; ++step) {
    const long long i = first + step * {{ threads }};
    if (i < count) y[i] = x[i] * {{ factor }};
  }
}
"""

scale = kgen.Kernel(
    SOURCE,
    name="scale",
    reference=lambda x, *, factor: x * factor,
    knobs={"threads": [128, 256, 512], "unroll": [1, 2, 4]},
    launch=lambda x, *, threads, unroll: kgen.Launch(
        grid=-(-x.numel() // (threads * unroll)), block=threads, args=[x.numel()]
    ),
)

if __name__ == "__main__":
    x = torch.randn(100_000, device="cuda" if torch.cuda.is_available() else "cpu")
    print(kgen.tune(scale, x, factor=3.0))
    torch.testing.assert_close(scale(x, factor=3.0), x * 3)
