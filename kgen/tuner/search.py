"""Which config to try next. It knows nothing of compilers or GPUs, so recorded trials can be replayed through it."""

import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, islice

import optuna
from optuna.trial import TrialState

from kgen.generator import Config
from kgen.generator.strategy import Space

OPENING = 8  # how many of the best guesses are tried before the sampler takes over
RIVAL = 2.0  # a strategy also opens if its best guess is predicted within this factor of the best of all
LEAST_RESULTS = 4  # that the sampler needs. Until they are in, further guesses keep the compilers busy.
PRIOR_WEIGHT = 4.0  # a config that is predicted 28% slower counts as one knob's whole range further away
OTHER_STRATEGY = 10.0  # the distance between configs of two strategies
SAMPLED_EVERY = 3  # after the opening, every third trial is the sampler's, and the others are steps from the best
PATIENCE = 48  # trials without a gain, after which only single steps from the best config are left
GAIN = 0.99  # a time below this share of the best is a gain

_warning_filters = threading.Lock()  # all threads share them, and jobs start side by side


class Search:
    """An Optuna study. `starts` and the best `guesses` are enqueued, and then single steps from the best config.

    The TPE sampler proposes every third trial, and all of them once the best config's steps are used up.

    `prior_us` is the cost model's time for a config, which is infinite for an illegal one.
    """

    def __init__(
        self,
        spaces: Mapping[str, Space],
        prior_us: Callable[[Config], float],
        starts: Sequence[Config],
        guesses: Sequence[Config],
        seed: int = 0,
    ) -> None:
        self.times: dict[Config, float] = {}  # infinite for those that failed
        self._spaces, self._prior_us, self._guesses = spaces, cache(prior_us), guesses
        self._pending: dict[Config, optuna.Trial] = {}
        self._informed: set[Config] = set()  # chosen after the first result. Only these use up patience.
        self._since_gain = 0
        best_of_each = {config.strategy: config for config in reversed(guesses)}.values()
        rivals = [config for config in best_of_each if self._prior_us(config) <= RIVAL * self._prior_us(guesses[0])]
        self._opening = [*starts, *sorted(rivals, key=self._prior_us), *guesses[:OPENING]]
        self._study = _new_study(seed)

    def ranking(self) -> list[Config]:
        """The configs that worked, the fastest first."""
        return sorted((config for config, time in self.times.items() if time < math.inf), key=self.times.__getitem__)

    def ask(self, finishing: bool = False) -> Config | None:
        """A legal config that is new. None if there is none for now, which is for good when nothing is pending.

        With `finishing`, the sampler has no turn while a step is left.
        """
        ranking, converged = self.ranking(), self._since_gain >= PATIENCE
        more_guesses = self._guesses if len(ranking) < LEAST_RESULTS else ()
        config = next(self._untried(chain(self._opening, more_guesses)), None)
        samplers_turn = len(self.times) < OPENING or (len(self.times) + len(self._pending)) % SAMPLED_EVERY == 0
        if config is None and ranking and (finishing or converged or not samplers_turn):
            config = min(self._untried(self._steps(ranking[0])), key=self._prior_us, default=None)
        if config is None and not converged:
            config = self._sample(ranking)
        if config and config not in self._pending:
            self._enqueue(config)
        if config and ranking:
            self._informed.add(config)
        return config

    def tell(self, config: Config, time_us: float) -> None:
        """Reports a time, which is infinite for a config that failed. The config need not have been asked for."""
        gained = time_us < GAIN * min(self.times.values(), default=math.inf)
        self._since_gain = 0 if gained else self._since_gain + (config in self._informed)
        self.times[config] = time_us
        if config not in self._pending:
            self._enqueue(config)
        self._study.tell(self._pending.pop(config), time_us)

    def _enqueue(self, config: Config) -> None:
        """Starts a trial of the study with this config."""
        space = self._spaces[config.strategy]
        places = {f"{config.strategy}.{name}": space[name].index(value) for name, value in config.knobs}
        self._study.enqueue_trial({"strategy": config.strategy, **places})
        trial = self._study.ask()
        self._pending[self._config_of(trial)] = trial

    def _config_of(self, trial: optuna.Trial) -> Config:
        """A knob's values are ordered, so the sampler draws a position among them."""
        strategy = trial.suggest_categorical("strategy", list(self._spaces))
        knobs = {
            name: values[trial.suggest_int(f"{strategy}.{name}", 0, len(values) - 1)]
            for name, values in self._spaces[strategy].items()
        }
        return Config.of(strategy, knobs)

    def _sample(self, ranking: Sequence[Config]) -> Config | None:
        """The sampler's proposal, or the config nearest to it that is worth a compile.

        The sampler knows nothing of legality or of the cost model, and it repeats itself. Most points of a large space
        are illegal, so asking again until one fits would take longer than the compile.
        """
        trial = self._study.ask()
        proposal = self._config_of(trial)
        neighbours = [other for config in (proposal, *ranking[:3]) for other in self._one_knob_changed(config)]
        nearest = min(
            self._untried([proposal, *neighbours, *self._guesses]),
            key=lambda config: self._distance(proposal, config) + PRIOR_WEIGHT * math.log(self._prior_us(config)),
            default=None,
        )
        if nearest == proposal:
            self._pending[proposal] = trial
        else:
            self._study.tell(trial, state=TrialState.FAIL)  # the sampler ignores failed trials
        return nearest

    def _untried(self, configs: Iterable[Config]) -> Iterator[Config]:
        """Those that are legal, and neither measured nor pending."""
        for config in configs:
            if config not in self.times and config not in self._pending and self._prior_us(config) < math.inf:
                yield config

    def _distance(self, a: Config, b: Config) -> float:
        """The sum over the knobs of how far apart their values lie, as a share of each knob's range."""
        if a.strategy != b.strategy:
            return OTHER_STRATEGY
        space = self._spaces[a.strategy]
        pairs = zip(a.knobs, b.knobs, strict=True)
        return sum(abs(space[name].index(x) - space[name].index(y)) / len(space[name]) for (name, x), (_, y) in pairs)

    def _one_knob_changed(self, config: Config) -> Iterator[Config]:
        for name, values in self._spaces[config.strategy].items():
            yield from (_with(config, name, value) for value in values)

    def _steps(self, config: Config) -> Iterator[Config]:
        """Each knob moved to its next legal value, in each direction."""
        for name, value in config.knobs:
            values = self._spaces[config.strategy][name]
            place = values.index(value)
            for side in (values[:place][::-1], values[place + 1 :]):
                moved = (_with(config, name, other) for other in side)
                yield from islice((step for step in moved if self._prior_us(step) < math.inf), 1)


def _new_study(seed: int) -> optuna.Study:
    """`group` models each strategy's knobs together, and `constant_liar` keeps proposals away from pending trials."""
    optuna.logging.set_verbosity(max(optuna.logging.get_verbosity(), optuna.logging.WARNING))
    with _warning_filters, warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=LEAST_RESULTS, multivariate=True, group=True, constant_liar=True
        )
    return optuna.create_study(sampler=sampler)


def _with(config: Config, name: str, value: int) -> Config:
    return Config(config.strategy, tuple((knob, value if knob == name else old) for knob, old in config.knobs))
