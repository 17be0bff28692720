"""Limits that the thin strategies share."""

from kgen.generator.targets import Target

UNIT = 8  # 16-bit elements in 16 bytes
MAX_REGISTERS = 255
MAX_MMAS = 256  # in an unrolled loop
MAX_STEP = 256  # the largest stride and dilation, so that rows and columns past a plane's end fit in 32 bits


def resident_blocks(target: Target, warps: int, shared_bytes: int, registers: int) -> int:
    """How many such blocks a multiprocessor holds. Its registers belong to four schedulers, which hold whole warps."""
    by_registers = 512 // registers * 4 // warps if registers <= MAX_REGISTERS else 0
    return min(target.blocks_per_sm(32 * warps, shared_bytes), by_registers)
