"""Fits the estimate of PyTorch's time to pytorch_times.json, and writes kgen/generator/pytorch_time.json.

    python benchmarks/fit_pytorch.py [--dry-run]    # needs no GPU; time_pytorch.py measures the times

It also prints the errors on layers that a fit has not seen, by cross-validation.
"""

import argparse
import json

import torch
from time_pytorch import Times, read_times
from torch import Tensor

from kgen.generator.pytorch_time import FACTORS, MATRIX_KINDS, Terms, terms, traits
from kgen.problems.files import write_text

FOLDS = 5
PULL = 1.0  # of each factor's logarithm towards zero, against the summed errors
# How much more an estimate that is too high counts than one that is too low. On dense layers PyTorch is often the
# faster one, and a high estimate would take them from it. On thin ones it is seldom faster, and sometimes ten times
# slower than usual, so a low estimate loses far more.
TOO_HIGH_IF_DENSE, TOO_HIGH_IF_THIN = 2.0, 0.5


class Fit:
    def __init__(self, times: Times) -> None:
        described = [traits(*call) for call in times]
        self.names = sorted({name for each in described for name, power in each.items() if power})
        self.powers = torch.tensor([[float(each.get(name, 0)) for name in self.names] for each in described])
        self.is_dense = torch.tensor([any(kind in each for kind in MATRIX_KINDS) for each in described])
        self.too_high = torch.where(self.is_dense, TOO_HIGH_IF_DENSE, TOO_HIGH_IF_THIN)
        self.terms = torch.tensor([terms(*call) for call in times])
        self.times = torch.tensor(list(times.values()))
        layers = [problem.layer.for_pass("grad_input", shape)[0] for problem, shape in times]  # alike in every pass
        numbers = {layer: number for number, layer in enumerate(dict.fromkeys(layers))}
        self.folds = torch.tensor([numbers[layer] % FOLDS for layer in layers])

    def errors(self, logs: Tensor) -> Tensor:
        """The logarithm of each estimate over its measured time. This is `pytorch_us`, on tensors."""
        memory, compute, *others = (self.terms * (self.powers @ logs).exp()).unbind(1)
        return ((memory.hypot(compute) + sum(others)) / self.times).log()

    def fit(self, rows: Tensor) -> Tensor:
        """The logarithms of the factors that best explain these times."""
        logs = torch.zeros(len(self.names), len(Terms._fields), requires_grad=True)
        optimizer = torch.optim.LBFGS([logs], max_iter=400, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            errors = self.errors(logs)[rows]
            sizes = torch.nn.functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=0.05)
            total = sizes @ torch.where(errors > 0, self.too_high[rows], 1.0) + PULL * logs.square().sum()
            total.backward()
            return total

        optimizer.step(loss)
        return logs.detach()

    def unseen_errors(self) -> Tensor:
        errors = torch.empty_like(self.times)
        for fold in range(FOLDS):
            errors[self.folds == fold] = self.errors(self.fit(self.folds != fold))[self.folds == fold]
        return errors

    def text(self, logs: Tensor) -> str:
        """The contents of pytorch_time.json."""
        rows = ([float(f"{factor:.3g}") for factor in row] for row in logs.exp().tolist())
        lines = (f" {json.dumps(name)}: {row}" for name, row in zip(self.names, rows, strict=True))
        return "{\n" + ",\n".join(lines) + "\n}\n"


def main(dry_run: bool) -> None:
    fit = Fit(read_times())
    shares, ratios = (0.05, 0.25, 0.5, 0.75, 0.95), fit.unseen_errors().exp()
    print("Quantiles of estimate / measured time, on unseen layers:")
    for name, rows in {"dense": fit.is_dense, "thin": ~fit.is_dense}.items():
        quantiles = zip(shares, ratios[rows].quantile(torch.tensor(shares)).tolist(), strict=True)
        print(f"{int(rows.sum())} {name} passes:", ", ".join(f"{share:.0%}: {ratio:.2f}" for share, ratio in quantiles))
    if not dry_run:
        write_text(FACTORS, fit.text(fit.fit(fit.folds >= 0)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dry-run", action="store_true", help="only print the errors")
    main(**vars(parser.parse_args()))
