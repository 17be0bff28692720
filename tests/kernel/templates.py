"""Small kernels, right and wrong, for the tests."""

import kgen

SIGNATURE = "const {{ T }}* x, {{ T }}* y, long long n"
DOUBLE = "if (i < n) y[i] = x[i] * 2;"


def elementwise(body=DOUBLE, signature=SIGNATURE, head="", **options):
    """`head` is on line 1 of the template, and `body` on line 4."""
    source = (
        f"{head}\n"
        f'extern "C" __global__ void kernel({signature}) {{\n'
        "  const long long i = blockIdx.x * blockDim.x + threadIdx.x;\n"
        f"  {body}\n"
        "}\n"
    )
    usual = {
        "reference": lambda x, **_: x * 2,
        "knobs": {"threads": [64, 32]},
        "launch": lambda x, *_, threads: kgen.Launch(grid=-(-x.numel() // threads), block=threads, args=[x.numel()]),
    }
    return kgen.Kernel(source, **usual | options)
