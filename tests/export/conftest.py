import builtins
import struct
from types import SimpleNamespace

import pytest

from kgen.generator.geometry import print_schedule
from kgen.problems import Call
from kgen.runtime import Emulator


def import_all_but_kgen(name, *args, **options):
    assert not name.startswith("kgen")
    return builtins.__import__(name, *args, **options)


@pytest.fixture
def load(monkeypatch):
    """Runs an exported file, as KernelBench does.

    With `emulated`, the emulator runs the file's launches. It cannot run the file's inline PTX, so it gets the source
    that the last export was made from. Another test shows that both compile to the same code.
    """
    exported = []
    monkeypatch.setattr("kgen.export.file.print_schedule", lambda each: exported.append(each) or print_schedule(each))

    def run(text, emulated=False):
        scope = {"__builtins__": vars(builtins) | {"__import__": import_all_but_kgen}}
        exec(text, scope)
        strategy = exported[-1]

        def launch_kernels(shape, operands):
            printed, (sizes, grids, scratch_bytes) = print_schedule(strategy), scope["schedule"](shape)
            source = strategy.source(Call(shape), exact=shape == scope.get("TUNED_SHAPE"))
            geometry = struct.pack(printed.sizes_format, *sizes), grids, scratch_bytes
            Emulator().load(source, printed.launches)(geometry, *operands)

        if emulated:
            scope.update(launch_kernels=launch_kernels, check_device=lambda device: None)
        return SimpleNamespace(**scope)

    return run
