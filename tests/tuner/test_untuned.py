"""benchmarks/untuned.py, with made-up times."""

import json
import sys

from benchmarks import untuned
from kgen.generator import H100, ranked_guesses
from kgen.problems import Problem, make_layer
from kgen.problems.files import Entry, write_layers
from kgen.selection.choice import choose


def test_each_pass_of_the_untuned_kernel_is_compared_with_the_winner_and_eager(
    emulated_gpu, monkeypatch, tmp_path, capsys
):
    entry = Entry(Problem(make_layer("avg_pool1d", {"kernel_size": 3, "stride": 2})), (4, 3, 101), name="small")
    forward, gradient = (choose(each.problem, each.shape, H100).config for each in entry.training_passes())
    better = next(config for config in ranked_guesses(entry.problem, H100, entry.shape) if config != forward)
    monkeypatch.setenv("PLANTED", json.dumps({str(forward): 400, str(better): 100, str(gradient): 50, "pytorch": 200}))
    monkeypatch.setattr("kgen.tuner.run.ranked_guesses", lambda problem, *_: [better] * (problem == entry.problem))
    planted = {forward, better, gradient}
    monkeypatch.setattr("kgen.tuner.run.predicted_us", lambda _, config, **__: 1 if config in planted else float("inf"))
    monkeypatch.setenv("KGEN_CACHE_DIR", str(tmp_path))  # so that it is put back
    write_layers(tmp_path / "layers.json", [entry])
    monkeypatch.setattr(sys, "argv", ["untuned.py", "--file", str(tmp_path / "layers.json"), "--budget", "300"])
    untuned.main()
    printed = capsys.readouterr().out
    assert "| small | forward | 400.0 | 100.0 | 200.0 | 25% | 0.50x |" in printed
    assert "| all | 1 | 50.0% | 25% | 1.41x | 0.50x | 1 of 2 |" in printed
