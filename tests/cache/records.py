"""Sample records, and child processes to use them from."""

import multiprocessing
from dataclasses import replace

from kgen.cache import Status, Trial, Winner
from kgen.generator import H100, Config
from kgen.ops import Expression, Fusion
from kgen.problems import Problem, make_layer

CONV = Problem(make_layer("conv1d", {"in_channels": 4, "out_channels": 8, "kernel_size": 3, "padding": 1}), tf32=True)
FUSED = replace(CONV, fusion=Fusion(epilogue=Expression((), (("mul", "x", "2.0"),), (("v0", "float32"),))))
CONFIG = Config.of("tiles", {"threads": 128, "unroll": 2})
SHAPE = (2, 4, 64)
TRIAL = Trial(CONV, H100.name, SHAPE, CONFIG, Status.OK, 5.0, 40, 0)


def winner(length=64, time_us=5.0, config=CONFIG, **fields):
    return Winner(CONV, H100.name, (2, 4, length), config, time_us, **fields)


def start(function, *args):
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    child.start()
    return child


def finish(*children):
    for child in children:
        child.join(120)
        child.kill()
    assert [child.exitcode for child in children] == [0] * len(children)
