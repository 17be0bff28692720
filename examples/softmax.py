"""Softmax over the last axis. With no GPU, run it with KGEN_EMULATE=1."""

from pathlib import Path

import torch

import kgen


def launch(x, *, threads, lanes):
    columns = x.shape[-1]
    rows = x.numel() // columns
    return kgen.Launch(grid=-(-rows // (threads // lanes)), block=threads, args=[rows, columns])


softmax = kgen.Kernel(
    Path(__file__).with_name("softmax.cu.jinja"),
    reference=lambda x: x.softmax(-1),
    knobs={
        "threads": [256, 64, 128, 512, 1024],  # in a block
        "lanes": [128, 16, 32, 64, 256, 512, 1024],  # threads that share a row
        "held": [4, 1, 2, 3, 6, 8, 16],  # vectors of the row that each thread keeps in registers
    },
    legal=lambda threads, lanes, held: lanes <= threads and threads * held <= 8192,
    launch=launch,
)

if __name__ == "__main__":
    x = torch.randn(64, 1000, device="cuda" if torch.cuda.is_available() else "cpu")
    print(kgen.tune(softmax, x))
    torch.testing.assert_close(softmax(x), x.softmax(-1))
