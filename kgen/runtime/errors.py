class CompileError(RuntimeError):
    """A compiler refused the source, or is not installed."""


class LaunchError(RuntimeError):
    """A kernel could not be loaded or launched, or the emulator saw it fault."""


class UnsupportedGpu(LaunchError):
    """kgen has no kernels for this GPU: it is too old, or not NVIDIA's, or the system is not Linux."""
