"""A tiled matrix product, with over a thousand configs. With no GPU, run it with KGEN_EMULATE=1."""

from pathlib import Path

import torch

import kgen


def launch(a, b, *, threads_x, threads_y, columns, rows):
    (m, k), n = a.shape, b.shape[1]
    grid = (-(-n // (threads_x * columns)), -(-m // (threads_y * rows)))
    return kgen.Launch(grid=grid, block=(threads_x, threads_y), args=[m, n, k])


def legal(threads_x, threads_y, columns, rows, depth):
    threads, shared_bytes = threads_x * threads_y, 4 * depth * (threads_x * columns + threads_y * rows + 4)
    return threads >= 64 and threads * (rows * columns + 32) <= 2**16 and shared_bytes <= 48 * 1024


matmul = kgen.Kernel(
    Path(__file__).with_name("matmul.cu.jinja"),
    reference=lambda a, b: a @ b,
    knobs={
        "threads_x": [16, 8, 32],
        "threads_y": [16, 4, 8, 32],
        "columns": [2, 1, 4, 8],  # of the product, for each thread
        "rows": [2, 1, 4, 8],
        "depth": [16, 4, 8, 32],  # of the tiles in shared memory
        "padded": [True, False],
    },
    legal=legal,
    launch=launch,
)

if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b = torch.randn(100, 70, device=device), torch.randn(70, 130, device=device)
    print(kgen.tune(matmul, a, b))
    torch.testing.assert_close(matmul(a, b), a @ b, rtol=1e-4, atol=1e-4)
