"""Records as JSON and as rows. Whatever is read is checked: only numbers and plain names get through."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from kgen.cache.records import Key, Status, Trial, Winner
from kgen.generator import PYTORCH, Config, migrate
from kgen.problems import Layer, LayerError, Problem
from kgen.problems.files import (
    PROBLEM_FIELDS,
    FileError,
    json_list,
    layer_json,
    parse_entry,
    parse_list,
    problem_json,
    read_json,
    shape_text,
)

FORMAT, VERSION = "kgen-winners", 2  # version 2 adds the fields output_layout and fusion
MAX_WINNERS = 200_000  # in one file
LEAST_US, MOST_US = 1e-3, 1e15  # of a time, so that the ratio of any two is finite

_TIMES = ("time_us", "torch_us", "floor_us")
_FIELDS = (*PROBLEM_FIELDS, "gpu", "config", "measured", *_TIMES, "runner_up")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,39}")
_GPU = re.compile(r"[A-Za-z0-9][A-Za-z0-9 _.,()+-]{0,99}")


def config_json(config: Config) -> dict[str, Any]:
    return {"strategy": config.strategy, "knobs": dict(config.knobs), "exact": config.exact}


def winner_json(winner: Winner) -> dict[str, Any]:
    data = problem_json(winner.problem, winner.shape)
    data |= {"gpu": winner.gpu, "config": config_json(winner.config), "measured": winner.measured}
    data |= {name: getattr(winner, name) for name in _TIMES}
    return data | ({"runner_up": config_json(winner.runner_up)} if winner.runner_up else {})


def parse_winner(item: Mapping[str, Any], shipped: bool = False) -> Winner:
    entry, gpu = parse_entry(item, fields=_FIELDS), item.get("gpu")
    if not isinstance(gpu, str) or not _GPU.fullmatch(gpu):
        raise LayerError("gpu", f"must be a GPU's name, not {gpu!r:.40}")
    config = _parse_config("config", item.get("config"))
    runner_up = None if item.get("runner_up") is None else _parse_config("runner_up", item["runner_up"])
    time_us, torch_us, floor_us = (_time(name, item.get(name)) for name in _TIMES)
    if item.get("measured", time_us is not None) is not (time_us is not None):
        raise LayerError("measured", "must be true with a time_us, and false without")
    if config == PYTORCH and time_us is None:
        raise LayerError("time_us", "is missing: PyTorch wins only by measurement")
    return Winner(entry.problem, gpu, entry.shape, config, time_us, torch_us, floor_us, runner_up, shipped)


def winners_text(winners: Iterable[Winner]) -> str:
    """The exported form: sorted, one winner a line."""
    items = map(winner_json, sorted(winners, key=lambda winner: (*key_row(winner.key)[:-1], winner.shape)))
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "winners": {json_list(items)}}}\n'


def read_winners(path: str | Path) -> list[Winner]:
    data = read_json(path)
    if not isinstance(data, dict) or data.get("format") != FORMAT or type(data.get("version")) is not int:
        raise FileError(f"{path}: not a file from `kgen cache export`")
    if not 1 <= data["version"] <= VERSION:
        raise FileError(f"{path}: has format {data['version']}, and this kgen reads up to {VERSION}; upgrade it")
    return parse_list(path, data.get("winners"), parse_winner, MAX_WINNERS)


def canonical(data: Any) -> str:
    return json.dumps(data, sort_keys=True, separators=(",", ":"))


@lru_cache(maxsize=4096)
def layer_key(layer: Layer) -> str:
    return canonical(layer_json(layer))


def layer_range(layer: Layer) -> tuple[str, str]:
    """The bounds of the `layer` column in all rows of this layer. Their texts differ only after the op's name."""
    return layer_key(layer).removesuffix("}") + ",", layer_key(layer)


def key_row(key: Key) -> tuple[Any, ...]:
    """A problem's fusion and other layouts, if it has any, are the last field in its `layer` column."""
    problem, gpu, shape = key
    return (_layer_column(problem), problem.dtype, problem.layout, problem.tf32, problem.pass_, gpu, shape_text(shape))


@lru_cache(maxsize=4096)
def _layer_column(problem: Problem) -> str:
    variant = problem.variant_json()
    return canonical(layer_json(problem.layer) | ({"variant": variant} if variant else {}))


def winner_row(winner: Winner) -> tuple[Any, ...]:
    config, runner_up = (c and canonical(config_json(c)) for c in (winner.config, winner.runner_up))
    return (*key_row(winner.key), config, winner.time_us, winner.torch_us, winner.floor_us, runner_up)


def row_winner(row: Sequence[Any]) -> Winner:
    config, *times, runner_up = row[7:]
    time_us, torch_us, floor_us = map(_stored_time, _TIMES, times)
    return Winner(*row_key(row), _config(config), time_us, torch_us, floor_us, runner_up and _config(runner_up))


def trial_row(trial: Trial) -> tuple[Any, ...]:
    key, config = key_row((trial.problem, trial.gpu, trial.shape)), canonical(config_json(trial.config))
    outcome = (str(trial.status), trial.time_us, trial.registers, trial.spill_bytes, trial.detail[:500])
    return (None, *key, config, *outcome, trial.revision)


def row_trial(row: Sequence[Any]) -> Trial:
    config, status, time_us, *rest = row[8:]
    return Trial(*row_key(row[1:]), _config(config), Status(status), _stored_time("time_us", time_us), *rest)


def row_key(row: Sequence[Any]) -> Key:
    problem, shape = _problem(*row[:5]), tuple(map(int, row[6].split("x")))
    problem.layer.check_input(shape)
    if not isinstance(row[5], str):
        raise ValueError("its GPU is garbled")
    return problem, row[5], shape


@lru_cache(maxsize=4096)
def _problem(layer: str, dtype: str, layout: str, tf32: bool, pass_: str) -> Problem:
    data = json.loads(layer)
    columns = {"dtype": dtype, "layout": layout, "tf32": tf32, "pass": pass_}
    return Problem.from_json(data | data.get("variant", {}) | columns)


@lru_cache(maxsize=4096)
def _config(text: str) -> Config:
    return _parse_config("config", json.loads(text))


def _parse_config(field: str, data: Any) -> Config:
    if not isinstance(data, dict) or not data.keys() <= {"strategy", "knobs", "exact"}:
        raise LayerError(field, "must be an object with a strategy, knobs and exact")
    strategy, knobs, exact = data.get("strategy"), data.get("knobs", {}), data.get("exact", False)
    if not isinstance(knobs, dict) or len(knobs) > 64 or not isinstance(exact, bool):
        raise LayerError(field, "knobs must be an object of at most 64 numbers, and exact true or false")
    for name in (strategy, *knobs):
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise LayerError(field, f"{name!r:.40} is not a name of a strategy or a knob")
    for name, value in knobs.items():
        if type(value) is not int or abs(value) >= 2**31:
            raise LayerError(field, f"the knob {name} must be a 32-bit whole number, not {value!r:.40}")
    return PYTORCH if strategy == PYTORCH.strategy else migrate(Config.of(str(strategy), knobs, exact))


def _time(field: str, value: Any) -> float | None:
    if value is None:
        return None
    if type(value) not in (int, float) or not LEAST_US <= value < MOST_US:
        raise LayerError(field, f"must be from {LEAST_US:g} to {MOST_US:g} microseconds, not {value!r:.40}")
    return float(value)


def _stored_time(field: str, value: Any) -> float | None:
    """A version 1 cache may hold any positive time."""
    return _time(field, LEAST_US if isinstance(value, float) and 0 < value < LEAST_US else value)
