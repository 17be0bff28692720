"""One Python file that builds and runs a layer's kernel without kgen."""

from kgen.export.errors import ExportError
from kgen.export.file import FORMAT, export_layer
from kgen.export.kernel import export_kernel
from kgen.export.kernelbench import KernelBench, export_kernelbench, read_kernelbench

__all__ = [
    "FORMAT",
    "ExportError",
    "KernelBench",
    "export_kernel",
    "export_kernelbench",
    "export_layer",
    "read_kernelbench",
]
