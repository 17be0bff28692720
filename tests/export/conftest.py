import builtins
from types import SimpleNamespace

import pytest

from kgen.generator import Plan, headers
from kgen.runtime import Emulator


def import_all_but_kgen(name, *args, **options):
    assert not name.startswith("kgen")
    return builtins.__import__(name, *args, **options)


@pytest.fixture
def load():
    """Runs an exported file, as KernelBench does. With `emulated`, its own CUDA and launches go to the emulator."""

    def run(text, emulated=False):
        scope = {"__builtins__": vars(builtins) | {"__import__": import_all_but_kgen}}
        exec(text, scope)

        def launch_kernels(plan, exact, operands):
            source = scope["KERNEL_PRELUDE"] + scope["EXACT_SIZES" if exact else "ANY_SIZES"] + scope["KERNEL_CODE"]
            for header in ("lib/types.cuh", "lib/ptx.cuh"):  # the emulator brings its own
                pasted = headers()[header].replace("#pragma once\n", "").replace('#include "lib/types.cuh"\n', "")
                source = source.replace(pasted, f'#include "{header}"\n')
            sizes = SimpleNamespace(pack=lambda: plan.sizes)
            schedule = SimpleNamespace(sizes=sizes, launches=plan.launches, scratch_bytes=None)
            Emulator().bind(Plan(source, schedule))(*operands)

        if emulated:
            scope.update(launch_kernels=launch_kernels, check_device=lambda device: None)
        return SimpleNamespace(**scope)

    return run
