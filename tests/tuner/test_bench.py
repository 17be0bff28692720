import pytest
import torch

import kgen.nn
from kgen import cache
from kgen.cache import Winner
from kgen.generator import PYTORCH, Ceilings
from kgen.nn.inspection import layer_calls
from kgen.problems import Problem, dense_strides, make_layer
from kgen.problems.files import Entry
from kgen.tuner.bench import bench, make_module, step_floor_us
from kgen.tuner.errors import TuneError
from kgen.tuner.worker.ceilings import measure_ceilings

CONV = make_layer("conv1d", {"in_channels": 64, "out_channels": 128, "kernel_size": 3, "bias": False})
POOL = make_layer("max_pool2d", {"kernel_size": 4, "stride": 1, "padding": 1})


@pytest.mark.parametrize(
    ("entry", "forward_us", "training_us"),
    [
        (Entry(Problem(CONV, tf32=True), (32, 64, 131072)), 1059.6, 2472.5),
        (Entry(Problem(POOL), (32, 64, 512, 512)), 1410.1, 2820.1),
    ],
)
def test_floors_are_those_of_the_stored_baselines(entry, forward_us, training_us):
    assert step_floor_us(Ceilings(), [entry]) == pytest.approx(forward_us, rel=1e-3)
    assert step_floor_us(Ceilings(), entry.training_passes()) == pytest.approx(training_us, rel=1e-3)


def test_without_a_gpu_nothing_is_timed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(TuneError, match="needs a CUDA GPU"):
        bench([Entry(Problem(POOL), (1, 1, 8, 8))])


@pytest.mark.gpu
def test_rows_say_what_ran_and_a_layer_that_is_too_large_fails_alone():
    conv, pool = Entry(Problem(CONV, "float16"), (4, 64, 4098)), Entry(Problem(POOL), (2, 8, 64, 64))
    cache.save_winner(Winner(pool.problem, torch.cuda.get_device_name(), pool.shape, PYTORCH, 1.0, 1.0))
    ours, huge, theirs = bench([conv, Entry(pool.problem, (2**16, 2**10, 512, 512)), pool])
    assert (ours.error, ours.ran_pytorch, theirs.error, theirs.ran_pytorch) == (None, False, None, True)
    assert min(ours.kgen_us, ours.eager_us, ours.cudnn_benchmark_us) > 0
    assert ours.kgen_peak_bytes >= 4 * 128 * 4096 * 2
    assert "too large" in huge.error and huge.kgen_us is None

    (step,) = bench([conv], backward=True)
    assert [kernel.pass_ for kernel in step.kernels] == ["forward", "grad_input", "grad_weight"]


@pytest.mark.gpu
def test_measuring_the_ceilings_leaves_pytorchs_precision_as_it_was():
    before = torch.backends.cuda.matmul.fp32_precision
    rates = measure_ceilings(torch.device("cuda"))
    assert min(rates.bytes_per_s, rates.half, rates.tf32, rates.float32, rates.launch_us) > 0
    assert torch.backends.cuda.matmul.fp32_precision == before


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("padding", [{"padding": 1}, {"padding": "same"}, {"padding": 2, "padding_mode": "reflect"}])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_passes_that_backward_tunes_are_those_that_training_runs(device, padding, layout):
    layer = make_layer("conv1d", {"in_channels": 2, "out_channels": 3, "kernel_size": 4} | padding)
    entry = Entry(Problem(layer, "float16", layout), (2, 2, 20))
    x = torch.empty_strided(entry.shape, dense_strides(entry.shape, layout), dtype=torch.float16, device=device)
    ran = layer_calls(make_module(kgen.nn, entry, x.device), x.normal_().requires_grad_(), backward=True)
    assert {(each.problem, each.shape) for each in ran} == {
        (each.problem, each.shape) for each in entry.training_passes()
    }
