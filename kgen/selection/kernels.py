"""From a call's sizes to a kernel that is ready to launch, in a few microseconds."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial

from kgen.generator import Config, Geometry, plan
from kgen.generator.geometry import compiled_schedule
from kgen.generator.plans import legal_strategy
from kgen.problems import Call, Problem
from kgen.runtime import Backend, Kernel, binary_key
from kgen.runtime.backend import Program
from kgen.selection import binaries
from kgen.selection.choice import Selector, config_for_call, selector


class KernelSet:
    """The kernels of one problem on one device. Each is loaded once, and a new size only evaluates its formulas.

    `cubins` are binaries by their `binary_key`. With them, nothing is compiled ahead and the cache is only a fallback.
    """

    def __init__(self, chooser: Selector, backend: Backend, cubins: Mapping[str, bytes] | None = None) -> None:
        self.problem, self.backend, self._cubins = chooser.problem, backend, cubins
        self.chooser = chooser
        self._loaded: dict[tuple[object, ...], tuple[Program, Callable[[Call], Geometry]]] = {}

    def bind(self, config: Config, call: Call) -> Kernel:
        """For a call that the layer can take, with a batch of at least 1."""
        config = config_for_call(config, call)
        if config.exact or not self.problem.layer.has_formulas:
            planned = plan(self.problem, config, self.backend.plan_target, call)
            return self.backend.bind(planned, partial(self._cubin, planned.source, call))
        program, geometry = self.for_any_size(config, call)
        return partial(program, geometry(call))

    def for_any_size(self, config: Config, call: Call) -> tuple[Program, Callable[[Call], Geometry]]:
        """The two halves of `bind`, for a config that is not exact and calls that give the same fields as this one."""
        given = tuple([value is None for value in vars(call).values()])
        key = (config.strategy, config.knobs, given)
        return self._loaded.get(key) or self._loaded.setdefault(key, self._load(config, call))

    def _load(self, config: Config, call: Call) -> tuple[Program, Callable[[Call], Geometry]]:
        strategy = legal_strategy(self.problem, config, self.backend.plan_target)
        source, (geometry, launches) = strategy.source(call, exact=False), compiled_schedule(strategy, call)
        return self.backend.load(source, launches, partial(self._cubin, source, call)), geometry

    def _cubin(self, source: str, call: Call) -> bytes:
        target = self.backend.target
        if self._cubins is not None:
            return self._cubins.get(binary_key(source, target)) or binaries.cubin(source, target)
        return binaries.cubin_for_call(source, self.problem, call.shape, target, self.backend.device)


def kernel_set(problem: Problem, backend: Backend) -> KernelSet:
    """With the winners that the cache has now. Ask again when they change."""
    return _kernel_set(selector(problem, backend.target), backend)


_kernel_set = lru_cache(maxsize=4096)(KernelSet)
