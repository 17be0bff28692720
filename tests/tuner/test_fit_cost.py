import json
import statistics
from dataclasses import dataclass

import pytest

from benchmarks.fit_cost import HERE, Fit, Sample, add_trials, read_calls
from kgen.cache import Status, Trial
from kgen.generator import H100, fitted, ranked_guesses
from kgen.generator.defaults import weigh
from kgen.generator.strategy import Cost
from kgen.problems.files import read_layers


@dataclass(frozen=True)
class ToyRates:
    load: float = 1.0
    store: float = 1.0
    unused: float = 7.0


@dataclass
class Toy:
    rates: ToyRates
    loads: int
    stores: int
    name = "mma"

    def cost(self, call):
        return Cost(0.1, self.loads * self.rates.load + self.stores * self.rates.store, 0.1)


def test_the_fit_finds_a_wrong_rate_and_the_generator_reads_what_it_writes(monkeypatch):
    monkeypatch.setattr(fitted, "RATES_IN_USE", in_use := {})
    monkeypatch.setattr("benchmarks.fit_cost.RATES_IN_USE", in_use)
    rates, truth = fitted.fitted(ToyRates), ToyRates(store=3.0)

    def sample(loads, stores):
        time_us = weigh(Toy(truth, loads, stores).cost(None), fitted.term_weights("mma"))
        return Sample(Toy(rates, loads, stores), None, time_us)

    fit = Fit([[sample(2 * n, 6 * n), sample(9 * n, n), sample(6 * n, 4 * n)] for n in range(1, 30)])
    change = fit.fit(range(29))
    assert statistics.mean(fit.regrets(fit.unchanged)) > 1.5 and set(fit.regrets(change)) == {1.0}
    assert rates == ToyRates()
    restricted = Fit(fit.calls, only="mma")
    assert "ToyRates" not in restricted.text(restricted.fit(range(29)))

    in_use.clear()
    monkeypatch.setattr(fitted, "_stored", json.loads(fit.text(change)))
    found = fitted.fitted(ToyRates)
    assert found.store / found.load == pytest.approx(3, rel=0.05) and found.unused == 7


def test_added_trials_replace_those_of_their_call_and_held_out_layers_stay_out(tmp_path):
    listed, held_out = (read_layers(HERE / f"workloads/{name}.json")[2] for name in ("headline", "held_out"))

    def add(entry, *times):
        configs = ranked_guesses(entry.problem, H100, entry.shape)
        configs = [config for config in configs if config.strategy == configs[0].strategy][: len(times)]
        key, wanted = (entry.problem, H100.name, entry.shape), dict(zip(configs, times, strict=True))
        add_trials(
            [Trial(*key, config, Status.OK, wanted[config]) for config in wanted], [configs[0].strategy], tmp_path
        )
        return wanted

    add(listed, 1.0, 2.0, 3.0)
    latest = add(listed, 4.5, 5.25)
    add(held_out, 6.0, 7.0)
    assert [{sample.strategy.config: sample.time_us for sample in call} for call in read_calls(tmp_path)] == [latest]


def test_the_fitted_constants_are_what_the_stored_trials_give():
    """After a change to a cost model or to its trials, run `python benchmarks/fit_cost.py`."""
    fit = Fit(read_calls())
    found, stored = json.loads(fit.text(fit.fit(range(len(fit.calls))))), json.loads(fitted.FITTED.read_bytes())
    for part in ("weights", "rates"):
        assert found[part].keys() == stored[part].keys()
        for name, constants in stored[part].items():
            assert found[part][name] == pytest.approx(constants, rel=0.03), name
