import runpy
from functools import partial

import pytest

from kgen.kernel.fingerprint import fingerprint

BASE = "SIZE = 4\ndef helper(x):\n    return x + 1\nf, g = lambda x: helper(x) * SIZE, lambda x: -x\n"


def of(tmp_path, text, in_file):
    if not in_file:
        exec(text, names := {})
        return fingerprint(names["f"])
    path = tmp_path / f"{len(list(tmp_path.iterdir()))}.py"
    path.write_text(text)
    return fingerprint(runpy.run_path(str(path))["f"])


@pytest.mark.parametrize("in_file", [True, False])
def test_it_follows_the_code_and_what_it_reads_but_not_the_layout(tmp_path, in_file):
    base = of(tmp_path, BASE, in_file)
    for old, new in (("* SIZE", "+ SIZE"), ("= 4", "= 5"), ("x + 1", "x + 2")):
        assert of(tmp_path, BASE.replace(old, new), in_file) != base
    for old, new in (("SIZE = 4", "# a comment\n\nSIZE = 4"), (") * S", ")*S"), ("-x", "+x")):
        assert of(tmp_path, BASE.replace(old, new), in_file) == base


def test_closures_partials_and_recursion():
    def scaled(factor):
        def function(x):
            return function(x - 1) if x else factor

        return function

    assert fingerprint(scaled(2)) == fingerprint(scaled(2)) != fingerprint(scaled(3))
    assert fingerprint(partial(max, default=1)) != fingerprint(partial(max, default=2))
