"""Which config serves a problem at a size, and where it came from. No torch here."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from kgen.cache import Winner
from kgen.generator import PYTORCH, Config, Target, default_config, default_configs, is_legal, predicted_us, spaces
from kgen.generator.defaults import HOST_US, best_guess
from kgen.generator.pytorch_time import pytorch_us
from kgen.generator.targets import Ceilings, capability_of
from kgen.problems import Call, Conv, LayerError, Problem, Shape, make_layer
from kgen.problems.files import input_text
from kgen.selection.buckets import bucket, size_distance
from kgen.selection.winners import version, winners_of

# Distances between sizes, in doublings. Beyond NEAR, the cost model must also find a winner no worse than the default.
NEAR = 3.0
NEAR_FOR_PYTORCH = 0.25  # its lead is narrow, and it picks another algorithm at another size
# The most that the cost model may predict for a winner, as a multiple of what it predicts for the default.
DISTANT_MARGIN, UNFUSED_MARGIN = 1.1, 1.3
# An unmeasured kernel runs only if the cost model predicts at most this share of a low estimate of PyTorch's time.
LEAD_OVER_PYTORCH = 0.9
ROW_LEAD = 1.0  # in 1D, where lengths often change, and cuDNN takes milliseconds to plan for each
# Inside a model, passing a call on costs the host about 20 us more than a launch. So a 2D pass that is shorter than the
# host's time runs on a kernel unless that loses more than this. 1D models have host time to spare from other layers.
SHORT_PASS_SLACK_US = 8
DOUBT = 0.1  # the low estimate lies this share of the way to the floor, since one far above the floor is unreliable
MAX_BUCKETED_ELEMENTS = 2**29  # larger calls are chosen for one by one, since some configs' grids would be too large
MAX_BUCKETS = 4096  # that one problem remembers


def config_for_call(config: Config, call: Call) -> Config:
    """An exact config has dense strides and unpacked weights built in. Any other call runs its general variant."""
    if config.exact and (call.x_strides, call.weight_stride, call.packed) != (None, None, None):
        return replace(config, exact=False)
    return config


@dataclass(frozen=True)
class Choice:
    config: Config  # PYTORCH where its op was faster, or where kgen has no kernel
    # "tuned", "shipped", "nearby", "estimate", "default" or "unsupported". A winner of another GPU of the architecture
    # is "borrowed", and one of the layer without its fusion is "unfused".
    # Where PyTorch's op is only expected to be faster, it is "expected".
    origin: str
    winner: Winner | None = None

    def for_call(self, call: Call) -> "Choice":
        return replace(self, config=config_for_call(self.config, call))

    @property
    def provenance(self) -> str:
        """Where the config came from, in words."""
        if self.origin == "expected":
            return "PyTorch's op is expected to be as fast as kgen's untuned kernel, or faster, at this size"
        if self.winner is None:
            return "default, not tuned" if self.origin == "default" else "kgen has no kernel for it on this GPU"
        size = input_text(self.winner.problem.layer, self.winner.shape)
        kind = "shipped winner" if self.winner.shipped else "tuned"
        where = {
            "tuned": "tuned for this size",
            "shipped": "shipped winner for this size",
            "nearby": f"{kind} for the nearby size {size}",
            "estimate": f"estimate for {size}, not measured",
            "borrowed": f"{kind} for {size} on {self.winner.gpu}, a GPU of the same architecture",
            "unfused": f"{kind} for the unfused layer at {size} on {self.winner.gpu}",
        }[self.origin]
        is_runner_up = self.winner.config == PYTORCH and self.origin != "unfused"
        return f"{where}; PyTorch was faster" if is_runner_up else where


class _Decision(NamedTuple):
    kernel: Choice  # the best one
    pytorch_wins: list[tuple[Shape, Choice]]  # winners that rank above it, and say that PyTorch was faster
    expects_pytorch: bool = False  # to be faster here, by the estimates


_EXPECTED = Choice(PYTORCH, "expected")


class Selector:
    """Chooses for one problem on one GPU, from a fixed list of winners. A choice depends on nothing else but the shape.

    A shape that has a winner is decided by itself. Any other is decided for its bucket, once.
    """

    def __init__(self, problem: Problem, target: Target, winners: Iterable[Winner]) -> None:
        self.problem, self.target = problem, target
        self._relatives = _relatives(problem)
        self.winners = [each for each in winners if self._kinship(each) is not None]
        self._least_sizes = problem.layer.least_sizes
        self._tuned: dict[Shape, _Decision | None] = dict.fromkeys(each.shape for each in self.winners)
        self._buckets: dict[Shape, _Decision] = {}
        self._guesses: dict[Shape, Choice] = {}
        self._shared: dict[
            Choice, Choice
        ] = {}  # buckets that choose alike give one object, which is quick to recognise

    def choose(self, shape: Shape, allow_pytorch: bool = True, by_estimate: bool = True) -> Choice:
        """The config is exact only for the size that it was tuned at, and then serves only dense operands.

        Without `by_estimate`, PyTorch's op is chosen only where it was measured to be faster.
        """
        if shape in self._tuned:
            decision = self._tuned[shape] = self._tuned[shape] or self._decide(shape, shape)
        elif not self.problem.layer.has_formulas:  # its sizes are no batch, channels and lengths to round
            decision = self._decide(shape, shape)
        else:
            typical = bucket(shape, self._least_sizes)
            decision = self._buckets.get(typical) or self._decide_bucket(typical) or self._decide(shape, shape)
        choice, pytorch_wins, expects_pytorch = decision
        if allow_pytorch:
            for won_at, pytorch in pytorch_wins:
                if size_distance(won_at, shape) <= NEAR_FOR_PYTORCH:
                    return pytorch
            if expects_pytorch and by_estimate:
                return _EXPECTED
        return choice

    def choose_for_fixed_size(self, shape: Shape, allow_pytorch: bool = True) -> Choice:
        """For a compiled graph whose sizes never change. With no winner, it gets a guess for its own size.

        The backend has already weighed the estimate of PyTorch's time, together with what it fuses.
        """
        if self.winners or not spaces(self.problem, self.target):
            choice = self.choose(shape, allow_pytorch, by_estimate=False)
            if choice.origin != "default":
                return choice
        if shape not in self._guesses:
            self._guesses[shape] = Choice(best_guess(self.problem, self.target, shape), "default")
        return self._guesses[shape]

    def configs(self) -> dict[Config, list[Shape]]:
        """Every config that `choose` can give at a size that fits a GPU. An exact one lists its shapes."""
        found: dict[Config, list[Shape]] = {}
        for winner in self.winners:
            if config := self._kernel_of(winner):
                found.setdefault(replace(config, exact=False), [])
                if config.exact and self.choose(winner.shape, allow_pytorch=False).config == config:
                    found[config] = list(dict.fromkeys([*found.get(config, []), winner.shape]))
        return found | {config: [] for config in default_configs(self.problem, self.target)}

    def _decide_bucket(self, typical: Shape) -> _Decision | None:
        try:
            elements = max(math.prod(typical), math.prod(self.problem.layer.output_shape(typical)))
        except LayerError:
            return None
        if elements > MAX_BUCKETED_ELEMENTS:
            return None
        if len(self._buckets) >= MAX_BUCKETS:
            self._buckets.clear()
        found = self._decide(typical, None)
        decision = self._buckets[typical] = found._replace(kernel=self._shared.setdefault(found.kernel, found.kernel))
        return decision

    def _decide(self, shape: Shape, exact_shape: Shape | None) -> _Decision:
        """Winners rank by whether they were measured, then by kinship, then by size. The user's beat shipped ones."""

        def rank(winner: Winner) -> tuple[object, ...]:
            nearness = (winner.shape != exact_shape, size_distance(winner.shape, shape))
            return (not winner.measured, self._kinship(winner), *nearness, winner.shipped, winner.gpu)

        pytorch_wins = []
        for winner in sorted(self.winners, key=rank):
            origin, config = self._origin(winner, exact_shape), self._kernel_of(winner)
            if winner.config == PYTORCH and origin != "unfused":
                pytorch_wins.append((winner.shape, Choice(PYTORCH, origin, winner)))
            if config is None:
                continue
            if winner.shape != exact_shape:
                config = replace(config, exact=False)
            if origin == "unfused":
                is_good = self._rivals_default(config, shape, UNFUSED_MARGIN)
            else:
                is_near = size_distance(winner.shape, shape) <= NEAR
                is_good = is_near or self._rivals_default(config, shape, DISTANT_MARGIN)
            if is_good:
                return self._decision(Choice(config, origin, winner), shape, pytorch_wins)
        if not spaces(self.problem, self.target):
            return _Decision(Choice(PYTORCH, "unsupported"), pytorch_wins)
        return self._decision(Choice(default_config(self.problem, self.target, shape), "default"), shape, pytorch_wins)

    def _decision(self, kernel: Choice, shape: Shape, pytorch_wins: list[tuple[Shape, Choice]]) -> _Decision:
        """In 1D a winner of another size is trusted, as PyTorch seldom comes close there."""
        problem = self.problem
        is_trusted = kernel.origin in ("tuned", "shipped") if problem.is_conv2d else kernel.origin != "default"
        may_lose = isinstance(problem.layer, Conv) and not problem.fusion and not is_trusted
        return _Decision(kernel, pytorch_wins, may_lose and self._expects_pytorch(kernel, shape))

    def _expects_pytorch(self, kernel: Choice, shape: Shape) -> bool:
        """cuDNN is near the floor on some layers. A winner that was timed beside it corrects the estimates."""
        problem, winner = self.problem, kernel.winner

        def times_us(size: Shape) -> tuple[float, float]:
            return predicted_us(problem, kernel.config, self.target, size), pytorch_us(problem, size, self.target)

        def share(size: Shape, ours: float, theirs: float) -> float:
            return ours / (theirs * min(Ceilings().floor_us(problem, size) / theirs, 1) ** DOUBT)

        ours, theirs = times_us(shape)
        if problem.is_conv2d and ours <= min(HOST_US, theirs + SHORT_PASS_SLACK_US):
            return False
        most = LEAD_OVER_PYTORCH if problem.is_conv2d else ROW_LEAD
        if winner and winner.config == PYTORCH:
            most *= min(share(winner.shape, *times_us(winner.shape)), 1)
        elif winner and winner.time_us and winner.torch_us:
            # Its peer may have been a matrix product, which is quicker than the op that it is known to have beaten.
            lead = max(winner.torch_us / winner.time_us, 1)
            most = max(most, share(winner.shape, *times_us(winner.shape)) * lead)
        return share(shape, ours, theirs) > most

    def _kinship(self, winner: Winner) -> tuple[int, bool] | None:
        """How far its problem is from this one, and whether its GPU is another. None if it is of no use here."""
        is_other_gpu = winner.gpu != self.target.name
        if winner.problem not in self._relatives:
            return None
        if is_other_gpu and capability_of(winner.gpu) != self.target.capability:
            return None
        kinship = self._relatives.index(winner.problem), is_other_gpu
        return kinship if winner.measured or not any(kinship) else None

    def _origin(self, winner: Winner, exact_shape: Shape | None) -> str:
        if not winner.measured:
            return "estimate"
        if winner.problem != self.problem:
            return "unfused"
        if winner.gpu != self.target.name:
            return "borrowed"
        return "nearby" if winner.shape != exact_shape else "shipped" if winner.shipped else "tuned"

    def _kernel_of(self, winner: Winner) -> Config | None:
        config = winner.runner_up if winner.config == PYTORCH else winner.config
        return config if config is not None and is_legal(self.problem, config, self.target) else None

    def _rivals_default(self, config: Config, shape: Shape, margin: float) -> bool:
        problem, target = self.problem, self.target
        default = default_config(problem, target, shape)
        return predicted_us(problem, config, target, shape) <= margin * predicted_us(problem, default, target, shape)


def selector(problem: Problem, target: Target) -> Selector:
    """With the winners that the cache has now."""
    return _selector(problem, target, version())


def choose(
    problem: Problem, shape: Shape, target: Target, allow_pytorch: bool = True, by_estimate: bool = True
) -> Choice:
    """The winner for this size, or else one for a similar size, GPU or problem, an estimate, or a default."""
    return selector(problem, target).choose(shape, allow_pytorch, by_estimate)


@lru_cache(maxsize=4096)
def _selector(problem: Problem, target: Target, winners_version: Hashable) -> Selector:
    layers = dict.fromkeys(relative.layer for relative in _relatives(problem))
    return Selector(problem, target, (winner for layer in layers for winner in winners_of(layer)))


def _relatives(problem: Problem) -> list[Problem]:
    """The problems whose winners may serve this one, the closest first. Fusing often adds or removes a bias."""
    plain, args = problem.plain, problem.layer.args()
    if problem == plain:
        return [problem]
    if "bias" not in args:
        return [problem, plain]
    return [problem, plain, replace(plain, layer=make_layer(problem.layer.op, args | {"bias": not args["bias"]}))]
