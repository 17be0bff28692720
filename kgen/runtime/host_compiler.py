"""Builds the emulator and its kernels with g++, and keeps the libraries in a private temporary folder."""

import hashlib
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from kgen.generator import Target, standalone
from kgen.generator.template import USER_PRELUDE
from kgen.runtime.errors import CompileError

HOST = Path(__file__).with_name("host")

_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-strict-aliasing", "-fno-exceptions", f"-I{HOST}"]
_TOOLKIT = f"-I{HOST / 'toolkit'}"  # twins of the toolkit's headers
_CORE_FLAGS = ["-O3", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]  # both checks would refuse a jump between stacks
# The sanitizers only insert calls, before every access to memory. host/memory.h answers them.
# With DWARF 5, addr2line names the wrong file after a #line directive.
_KERNEL_FLAGS = [
    *("-O1", "-gdwarf-4", "-g1", "-w", "-fwrapv", "-fno-math-errno", "-fno-stack-protector", "-fmax-errors=5"),
    *("-fsanitize=kernel-address,alignment,bounds,integer-divide-by-zero", "-fno-sanitize-recover=all"),
    *("--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0", "--param=asan-globals=0"),
    *("-nostdlib", "-fno-threadsafe-statics", "-Wl,-Bsymbolic", "-DKGEN_EMULATED"),
]
# Most kernels take longer to build than to run. These passes are a fifth of the build, and the checks hide their gain.
_SKIPPED_PASSES = """
    tree-pta dse tree-dse move-loop-invariants tree-dominator-opts forward-propagate tree-loop-optimize ipa-pure-const
    tree-slsr tree-sink if-conversion if-conversion2 cprop-registers tree-ch guess-branch-probability tree-reassoc
    tree-bit-ccp shrink-wrap reorder-blocks
"""
_KERNEL_FLAGS += [f"-fno-{name}" for name in _SKIPPED_PASSES.split()]

_DYNAMIC_SHARED = re.compile(r"\bextern\s+__shared__\b([^;]*\]\s*);|\b__shared__\s+extern\b([^;]*\]\s*);")


@cache
def core_library() -> Path:
    return _build('#include "core.cpp"\n', _CORE_FLAGS, [])


def kernel_library(source: str, kernels: tuple[str, ...], target: Target) -> Path:
    """A library with an `entry_NAME` for each of these kernels."""
    if is_users := USER_PRELUDE in source:
        source = f'#include "user_kernels.h"\n{_with_host_shared_memory(source)}'
    if not is_users or '#include "lib/' in source:  # kgen's names could clash with a user's who did not ask for them
        source = f'#include "lib/types.cuh"\n{source}'
    text = standalone(f'#include "intrinsics.h"\n{source}', keep=("lib/ptx.cuh",))
    text += "".join(f"\nKGEN_ENTRY({name})" for name in kernels)
    return _build(
        text, [*_KERNEL_FLAGS, _TOOLKIT, f"-D__CUDA_ARCH__={target.capability}0"], [str(core_library()), "-lm"]
    )


def _with_host_shared_memory(source: str) -> str:
    """Rewrites the declarations that the macro `__shared__`, which means static, cannot serve."""
    source = _DYNAMIC_SHARED.sub(r'extern\1\2 asm("emulator_shared");', source)
    source = re.sub(r"\bstatic\s+__shared__\b|\b__shared__\s+static\b", "__shared__", source)
    return re.sub(r"(__shared__\s+)alignas\b", r"\1__align__", source)


def source_lines(library: Path, offsets: list[int]) -> list[str]:
    """The kernel's lines at these offsets into its library, with the lines that they were inlined into."""
    addr2line, source = shutil.which("addr2line"), library.with_suffix(".cpp")
    if not (addr2line and offsets and source.exists()):
        return []
    command = [addr2line, "--inlines", "--exe", str(library), *map(hex, offsets)]
    places = (line.partition(":") for line in subprocess.run(command, capture_output=True, text=True).stdout.split())
    lines = source.read_text("utf-8").splitlines()
    found = [(Path(path).name, int(number)) for path, _, number in places if number.isdigit()]
    # After a #line directive, as in a user's template, only the place is known.
    texts = [
        lines[number - 1].strip() if file == source.name else f"{file}:{number}"
        for file, number in found
        if file in (source.name, "template")
    ]
    return [text for text in texts if not text.startswith("KGEN_ENTRY")]


def _build(text: str, flags: list[str], libraries: list[str]) -> Path:
    key = hashlib.sha256("\0".join([_toolchain_digest(), text, *flags]).encode()).hexdigest()[:32]
    library = _folder() / f"{key}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            source, built = Path(scratch, f"{key}.cpp"), Path(scratch, library.name)
            source.write_text(text, "utf-8")
            command = [_compiler(), *_FLAGS, *flags, source.name, "-o", built.name, *libraries]
            result = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            if result.returncode:
                raise CompileError(f"g++ failed for the emulator: {result.stderr.replace(key, 'kernel').strip()}")
            source.replace(library.with_suffix(".cpp"))
            built.replace(library)
    return library


def _compiler() -> str:
    path = shutil.which("g++")
    if path is None or sys.platform != "linux":
        raise CompileError("the host emulator needs Linux and g++ (on Debian and Ubuntu: apt install g++)")
    return path


@cache
def _toolchain_digest() -> str:
    version = subprocess.run([_compiler(), "--version"], capture_output=True).stdout
    files = [path.read_bytes() for path in sorted(HOST.rglob("*.*"))]
    return hashlib.sha256(b"\0".join([version, os.uname().machine.encode(), *files])).hexdigest()


def _folder() -> Path:
    """Its libraries get loaded, so nobody else may write there."""
    folder = Path(tempfile.gettempdir(), f"kgen-emulator-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise CompileError(f"{folder} is not a private folder: remove it, or set TMPDIR")
    return folder
