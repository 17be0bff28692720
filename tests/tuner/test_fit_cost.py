import json
import statistics
from dataclasses import dataclass

import pytest

from benchmarks.fit_cost import Fit, Sample
from kgen.generator import fitted
from kgen.generator.defaults import weigh
from kgen.generator.strategy import Cost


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

    in_use.clear()
    monkeypatch.setattr(fitted, "_stored", json.loads(fit.text(change)))
    found = fitted.fitted(ToyRates)
    assert found.store / found.load == pytest.approx(3, rel=0.05) and found.unused == 7
