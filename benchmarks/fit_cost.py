"""Fits the cost models' constants to the H100 trials in cost_trials/, and writes kgen/generator/fitted.json.

    python benchmarks/fit_cost.py                                  # needs no GPU
    python benchmarks/fit_cost.py --only 'mma|wgmma|TensorRates'   # while working on one strategy
    KGEN_CACHE_DIR=DIR kgen tune --file LIST --backward            # for new trials, on an H100
    KGEN_CACHE_DIR=DIR python benchmarks/fit_cost.py --add         # copies them to cost_trials/, and then fits

The constants are each strategy's three weights, and every dataclass that a cost model passes to `fitted`. The fit
starts from weights of 1 and the dataclasses' defaults, so its result depends only on the code and the trials.
A constant that the trials say little about stays near where it started.
The model only ranks configs of one call, so each call has an offset of its own, and its faster configs count most.
"""

import argparse
import json
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kgen import cache
from kgen.generator import H100, STRATEGIES, Config, migrate
from kgen.generator.fitted import FITTED, RATES_IN_USE, term_weights
from kgen.generator.plans import instantiate
from kgen.generator.strategy import Strategy
from kgen.problems import Call, Problem, Shape
from kgen.problems.files import json_list, parse_entry, problem_json, read_layers, write_text

HERE = Path(__file__).parent
TRIALS = HERE / "cost_trials"  # a file for each strategy
FOLDS = 4
ROUNDS = 3  # of fitting a linear model of the rates' effects, and evaluating the real costs again
NUDGE = 0.05  # the change of a rate's logarithm by which its effect is measured
PULL = 0.1  # of the constants and the offsets, towards where they started. It predicts unseen layers best.

Times = dict[tuple[Problem, Shape], dict[Config, float]]


@dataclass(frozen=True)
class Sample:
    strategy: Strategy[Any]
    call: Call
    time_us: float


def read_times(path: Path) -> Times:
    """One strategy's file. For each call it has the knobs' names, and for each trial their values and the time."""
    times = {}
    for item in json.loads(path.read_bytes()) if path.exists() else ():
        entry = parse_entry(item["call"])
        times[entry.problem, entry.shape] = {
            migrate(Config.of(path.stem, dict(zip(item["knobs"], values, strict=True)))): time_us
            for *values, time_us in item["trials"]
        }
    return times


def write_times(path: Path, times: Times) -> None:
    items = (
        {
            "call": problem_json(*call),
            "knobs": [name for name, _ in next(iter(trials)).knobs],
            "trials": [[*dict(config.knobs).values(), round(time_us, 2)] for config, time_us in trials.items()],
        }
        for call, trials in times.items()
    )
    write_text(path, json_list(items) + "\n")


def add_trials(trials: Iterable[cache.Trial], strategies: Sequence[str], folder: Path = TRIALS) -> None:
    """Stores the H100 trials of these strategies, but for held-out layers. They replace those of the same calls."""
    lists = (HERE / "workloads").glob("*held_out.json")
    held_out = {each.problem.layer for path in lists for entry in read_layers(path) for each in entry.training_passes()}
    added: dict[str, Times] = defaultdict(lambda: defaultdict(dict))
    for trial in trials:
        if trial.gpu == H100.name and trial.time_us and not trial.config.exact and trial.problem.layer not in held_out:
            added[trial.config.strategy][trial.problem, trial.shape][trial.config] = trial.time_us
    for name in added.keys() & strategies:
        path = folder / f"{name}.json"
        write_times(path, read_times(path) | added[name])


def read_calls(folder: Path = TRIALS) -> list[list[Sample]]:
    """For each call, the stored trials that are still legal."""
    calls = defaultdict(list)
    for path in sorted(folder.glob("*.json")):
        for (problem, shape), trials in read_times(path).items():
            for config, time_us in trials.items():
                if strategy := instantiate(problem, config, H100):
                    calls[problem, shape].append(Sample(strategy, Call(shape), time_us))
    return [samples for samples in calls.values() if len(samples) > 1]


@dataclass(frozen=True)
class Change:
    """The logarithms of the factors by which the constants differ from where the fit starts."""

    weights: Tensor  # by strategy and term
    rates: Tensor


class Fit:
    """It changes only the weights of the strategies, and the classes of rates, whose whole name matches `only`."""

    def __init__(self, calls: Sequence[Sequence[Sample]], only: str = ".*") -> None:
        self.calls, self.samples = calls, [sample for samples in calls for sample in samples]
        self.call_of = torch.tensor([number for number, samples in enumerate(calls) for _ in samples])
        self.strategy_of = torch.tensor([list(STRATEGIES).index(sample.strategy.name) for sample in self.samples])
        self.times = torch.tensor([sample.time_us for sample in self.samples])
        self.is_free = re.compile(only).fullmatch
        self.weights_free = torch.tensor([[bool(self.is_free(name))] for name in STRATEGIES])
        weights_in_use = torch.tensor([term_weights(name) for name in STRATEGIES])
        self.weights = weights_in_use.masked_fill(self.weights_free, 1)
        starts = {kind: type(rates)() if self.is_free(kind) else rates for kind, rates in RATES_IN_USE.items()}
        self.rates = {(kind, name): rate for kind, rates in starts.items() for name, rate in vars(rates).items()}
        self.unchanged = Change(torch.zeros_like(self.weights), torch.zeros(len(self.rates)))
        factors = [vars(RATES_IN_USE[kind])[name] / rate for (kind, name), rate in self.rates.items()]
        self.in_use = Change((weights_in_use / self.weights).log(), torch.tensor(factors).log())
        self.slopes = self._slopes()

    def fit(self, calls: Sequence[int]) -> Change:
        """The change that best explains the times of these calls."""
        best = torch.tensor([min(sample.time_us for sample in samples) for samples in self.calls])
        importance = best[self.call_of] / self.times
        importance /= torch.zeros(len(self.calls)).index_add(0, self.call_of, importance)[self.call_of]
        importance *= torch.isin(self.call_of, torch.tensor(calls))
        change = self.unchanged
        for _ in range(ROUNDS):
            change = self._improve(change, importance)
        return change

    def regrets(self, change: Change) -> list[float]:
        """For each call, the time of the config that the model would pick, over the best one's."""
        predicted = self._predicted(self._log_terms(change.rates), change.weights)
        counts = [len(samples) for samples in self.calls]
        pairs = zip(predicted.split(counts), self.times.split(counts), strict=True)
        return [float(times[figures.argmin()] / times.min()) for figures, times in pairs]

    def text(self, change: Change) -> str:
        """The contents of fitted.json. What `only` leaves out stays as it is there, and what has no trials goes."""
        stored = json.loads(FITTED.read_bytes())
        weights = {name: row for name, row in stored["weights"].items() if not self.is_free(name)}
        for name, row in zip(STRATEGIES, (self.weights * change.weights.exp()).tolist(), strict=True):
            if self.is_free(name) and any(sample.strategy.name == name for sample in self.samples):
                weights[name] = [round(each, 3) for each in row]
        lines = ",\n".join(f'  "{name}": {json.dumps(weights[name])}' for name in STRATEGIES if name in weights)
        changed = defaultdict(dict)
        for ((kind, name), rate), factor in zip(self.rates.items(), change.rates.exp().tolist(), strict=True):
            changed[kind][name] = float(f"{rate * factor:.3g}")
        has_effect = {kind for (kind, _), slope in zip(self.rates, self.slopes.unbind(2), strict=True) if slope.any()}
        rates = {kind: values for kind, values in stored["rates"].items() if not self.is_free(kind)}
        rates |= {kind: changed[kind] for kind in changed if kind in has_effect}
        indented = json.dumps(dict(sorted(rates.items())), indent=1).replace("\n", "\n ")
        return f'{{\n "weights": {{\n{lines}\n }},\n "rates": {indented}\n}}\n'

    def _improve(self, start: Change, importance: Tensor) -> Change:
        log_terms = self._log_terms(start.rates)
        weights, rates = start.weights.clone().requires_grad_(), start.rates.clone().requires_grad_()
        offsets = torch.zeros(len(self.calls), requires_grad=True)
        optimizer = torch.optim.LBFGS([weights, rates, offsets], max_iter=200, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            predicted = self._predicted(
                log_terms + self.slopes @ (rates - start.rates), weights * self.weights_free
            ).log()
            errors = torch.nn.functional.smooth_l1_loss(
                predicted + offsets[self.call_of], self.times.log(), reduction="none", beta=0.1
            )
            total = errors @ importance + PULL * sum(values.square().sum() for values in (weights, rates, offsets))
            total.backward()
            return total

        optimizer.step(loss)
        return Change(weights.detach(), rates.detach())

    def _predicted(self, log_terms: Tensor, weights: Tensor) -> Tensor:
        """`defaults.weigh`, on tensors."""
        memory, compute, latency = (log_terms + (self.weights.log() + weights)[self.strategy_of]).exp().unbind(1)
        return memory.hypot(compute) + latency

    def _log_terms(self, rates: Tensor, rows: Sequence[int] | None = None) -> Tensor:
        samples = self.samples if rows is None else [self.samples[row] for row in rows]
        with self._changed(rates):
            costs = [sample.strategy.cost(sample.call) for sample in samples]
        return torch.tensor([(cost.memory, cost.compute, cost.latency) for cost in costs]).clamp(min=1e-6).log()

    def _slopes(self) -> Tensor:
        """How the logarithm of each sample's terms grows with that of each free rate."""
        base, slopes = self._log_terms(self.unchanged.rates), torch.zeros(len(self.samples), 3, len(self.rates))
        for kind in filter(self.is_free, RATES_IN_USE):
            own = torch.tensor([each == kind for each, _ in self.rates])
            rows = (self._log_terms(NUDGE * own) != base).any(1).nonzero().flatten().tolist()
            for column in own.nonzero().flatten().tolist() if rows else ():
                nudged = self._log_terms(NUDGE * torch.eye(len(self.rates))[column], rows)
                slopes[rows, :, column] = (nudged - base[rows]) / NUDGE
        return slopes

    @contextmanager
    def _changed(self, rates: Tensor) -> Iterator[None]:
        """Gives the generator other rates for a while."""
        in_use = {kind: dict(vars(each)) for kind, each in RATES_IN_USE.items()}
        try:
            for ((kind, name), rate), factor in zip(self.rates.items(), rates.exp().tolist(), strict=True):
                vars(RATES_IN_USE[kind])[name] = rate * factor
            yield
        finally:
            for kind, values in in_use.items():
                vars(RATES_IN_USE[kind]).update(values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dry-run", action="store_true", help="print the constants instead of writing them")
    parser.add_argument("--add", action="store_true", help="first store the cache's trials of the present kernels")
    parser.add_argument("--only", default=".*", metavar="REGEX", help="the strategies and classes of rates to fit")
    args = parser.parse_args()
    strategies = [name for name in STRATEGIES if re.fullmatch(args.only, name)]
    if args.add:
        add_trials(
            (trial for trial in cache.all_trials() if trial.revision == cache.revision()), strategies or [*STRATEGIES]
        )
    calls = [
        samples for samples in read_calls() if not strategies or any(s.strategy.name in strategies for s in samples)
    ]
    layers = list(dict.fromkeys(samples[0].strategy.problem.layer for samples in calls))
    if len(layers) < FOLDS:
        raise SystemExit(f"{TRIALS} holds trials of {len(layers)} layers: too few to fit")
    fit, fold_of = Fit(calls, args.only), [layers.index(samples[0].strategy.problem.layer) % FOLDS for samples in calls]
    by_fold = [fit.regrets(fit.fit([n for n, own in enumerate(fold_of) if own != fold])) for fold in range(FOLDS)]
    change = fit.fit(range(len(calls)))
    print(f"{len(fit.samples)} trials of {len(calls)} calls. The model's pick over the best, geometric mean:")
    for label, regrets in (
        ("before", fit.regrets(fit.in_use)),
        ("after, cross-validated", [by_fold[fold][number] for number, fold in enumerate(fold_of)]),
        ("after, on the fitted data", fit.regrets(change)),
    ):
        print(f"  {label:26}{statistics.geometric_mean(regrets):.3f}")
    if args.dry_run:
        print(fit.text(change))
    else:
        write_text(FITTED, fit.text(change))


if __name__ == "__main__":
    main()
