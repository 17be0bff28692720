import pytest

from kgen.report.tables import table_text

COLUMNS = ["Layer", "kgen", "Eager", "cudnn.benchmark", "torch.compile", "Speedup", "Empty", "Ran"]
LABEL = "ConvTranspose1d(1536, 768, 16, stride=8, padding=4), bfloat16, grad_input on 8x1536x400"
ROWS = [[LABEL, "12.5 us", "101 us", "99.0 us", "88.0 us", "7.04x", "-", "wgmma (tuned)"], ["stem", *["-"] * 7]]


@pytest.mark.parametrize("width", [40, 80, 96, 100, 120, 200])
def test_a_table_fits_and_loses_no_word(width):
    text = table_text(COLUMNS, ROWS, COLUMNS[1:6], width)
    assert max(map(len, text.splitlines())) <= width
    assert all(part in text for part in [*LABEL.split(), *ROWS[0][1:6], "stem"]) and "Empty" not in text


def test_with_no_width_each_row_is_one_line():
    assert table_text(["Layer", "Time"], [["a\x1b[2J\n[b]", "1 us"], ["c", "10 ms"]], ["Time"]).splitlines() == [
        "Layer       Time",
        "-" * 16,
        "a [2J [b]   1 us",
        "c          10 ms",
    ]
