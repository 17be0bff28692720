import contextlib
import inspect
import re
import shutil
import subprocess
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest
import torch

from kgen.export import ExportError, export_layer
from kgen.generator import H100, STRATEGIES, TARGETS, default_config, plan
from kgen.ops import Fusion
from kgen.problems import OPS, Call, LayerError, Problem, make_layer
from kgen.runtime import backend_for, compile_cubin
from tests.generator.machine_code import machine_code
from tests.support import random_case

CONV = Problem(make_layer("conv1d", {"in_channels": 32, "out_channels": 48, "kernel_size": 3, "padding": 1}), tf32=True)
SHAPE = (2, 32, 70)


def forward_case(strategy, seed=0):
    """None for a strategy that serves no forward pass of a plain torch.nn layer."""
    random = Random(seed)
    cases = filter(None, (random_case(random, strategy, H100, fused=False) for _ in range(12)))
    return next((case for case in cases if case[0].pass_ == "forward" and case[0].layer.op in OPS), None)


FORWARD = [name for name in STRATEGIES if "grad" not in name and forward_case(name)]


@pytest.mark.parametrize("strategy", FORWARD)
def test_the_file_launches_every_size_as_kgen_does(load, strategy, monkeypatch):
    problem, config, shape = forward_case(strategy)
    config, random, launches = replace(config, exact=False), Random(0), []
    exported = load(export_layer(problem, shape, H100, config))
    extension = SimpleNamespace(launch=lambda *arguments: launches.append(arguments))
    exported.launch_kernels.__globals__["build_extension"] = lambda: extension
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=5))
    kernels = re.findall(r"any_size::(\w+)", exported.LAUNCH_BODY)
    overlaps = re.search(r"overlaps\[\] = \{(.*?)\}", exported.LAUNCH_BODY)[1].split(", ")
    for _ in range(40):
        most = random.choice([9, 300, 10**5 if problem.layer.rank == 1 else 500])
        other = (random.randint(1, 70), shape[1], *(random.randint(1, most) for _ in shape[2:]))
        try:
            assert problem.layer.output_shape(other) == exported.output_shape(other)
        except LayerError as error:
            with pytest.raises(ValueError, match=re.escape(str(error))):
                exported.output_shape(other)
            continue
        expected, operands = plan(problem, config, H100, Call(other)).schedule, [torch.empty(1)]
        launches.clear()
        exported.launch_kernels(other, operands)
        assert [len(scratch) for scratch in operands[1:]] == [expected.scratch_bytes] * (
            expected.scratch_bytes is not None
        )
        pointers = [operand.data_ptr() for operand in operands]
        assert [(kernels[number], int(overlaps[number]), *rest) for number, *rest in launches] == [
            (each.kernel, each.overlaps, False, *each.grid, pointers, expected.sizes.pack(), 5)
            for each in expected.launches
        ]


@pytest.mark.parametrize("strategy", FORWARD)
def test_the_files_cuda_compiles_to_kgens_own_code(load, strategy):
    problem, config, shape = forward_case(strategy)
    is_exact = FORWARD.index(strategy) % 2 == 0
    config = replace(config, exact=is_exact)
    exported = load(export_layer(problem, shape, H100, config))
    source = exported.KERNEL_PRELUDE + (exported.EXACT_SIZES if is_exact else exported.ANY_SIZES) + exported.KERNEL_CODE
    sources = source.replace("__global__", 'extern "C" __global__'), plan(problem, config, H100, Call(shape)).source
    got, expected = (machine_code(compile_cubin(each, H100).cubin) for each in sources)
    assert got == expected


def test_an_exported_convolution_is_short():
    layer = make_layer("conv1d", {"in_channels": 64, "out_channels": 128, "kernel_size": 3, "bias": False})
    assert export_layer(Problem(layer, tf32=True), (32, 64, 131072), H100).count("\n") <= 905


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs the CUDA toolkit")
def test_nvcc_compiles_every_strategy(load, tmp_path):
    parts = []
    for strategy in FORWARD:
        problem, config, shape = forward_case(strategy)
        source = load(export_layer(problem, shape, H100, replace(config, exact=strategy == "wgmma"))).CUDA_SOURCE
        includes, _, rest = source.partition("namespace")
        parts.append(f"{includes}namespace case_{strategy} {{\nnamespace{rest}}}\n")
    (tmp_path / "all.cu").write_text("".join(parts))
    command = ["nvcc", "-std=c++17", "-w", "--ptx", "-gencode=arch=compute_90a,code=compute_90a", "all.cu"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert (tmp_path / "all.ptx").read_text().count(".entry") > len(FORWARD)


def small_integers(*shape):
    return torch.randint(-3, 4, shape).float()


def assert_matches_pytorch(model, device):
    reference = torch.nn.Conv1d(32, 48, 3, padding=1)
    reference.load_state_dict({"weight": small_integers(48, 32, 3), "bias": small_integers(48)})
    model.load_state_dict(reference.state_dict())
    inputs = [small_integers(*shape) for shape in (SHAPE, (3, 32, 201), (32, 9), (0, 32, 9))]
    for x in [*inputs, small_integers(2, 70, 32).transpose(1, 2)]:
        assert model.to(device)(x.to(device)).relu_().cpu().equal(reference(x).relu())


def exact_export(target):
    return export_layer(CONV, SHAPE, target, replace(default_config(CONV, target, SHAPE), exact=True))


def test_a_convolution_takes_any_batch_and_length(load):
    assert_matches_pytorch(load(exact_export(H100), emulated=True).ModelNew(), "cpu")


@pytest.mark.gpu
@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs the CUDA toolkit")
def test_it_builds_and_runs_on_the_gpu(load):
    assert_matches_pytorch(load(exact_export(backend_for(torch.device("cuda")).target)).ModelNew(), "cuda")


@pytest.mark.parametrize("op", ["conv2d", "conv_transpose2d"])
def test_a_channels_last_2d_convolution_holds_its_weight_so(load, op):
    args = {"in_channels": 4, "out_channels": 6, "kernel_size": (3, 2), "stride": (1, 2), "padding": (1, 0)}
    problem = Problem(make_layer(op, args), layout="channels_last")
    model = load(export_layer(problem, (2, 4, 9, 9), H100), emulated=True).ModelNew()
    reference = getattr(torch.nn, OPS[op].module)(**args)
    reference.load_state_dict({name: small_integers(*each.shape) for name, each in reference.state_dict().items()})
    model.load_state_dict(reference.state_dict())
    assert model.weight.is_contiguous(memory_format=torch.channels_last)
    for x in (small_integers(3, 4, 5, 12), small_integers(4, 7, 3)):
        assert model(x).equal(reference(x)) and model(x).stride(-3) == 1
    if op == "conv_transpose2d":
        with pytest.raises(ValueError, match="output_size"):
            model(x, output_size=[8, 6])


def test_a_pool_keeps_its_layout_and_gives_indices(load):
    args = {"kernel_size": (3, 2), "stride": 2, "ceil_mode": True, "return_indices": True}
    problem = Problem(make_layer("max_pool2d", args), "bfloat16", "channels_last")
    model = load(export_layer(problem, (2, 8, 9, 9), H100), emulated=True).ModelNew()
    x = torch.randn(3, 5, 12, 7).bfloat16().contiguous(memory_format=torch.channels_last)
    for got, expected in zip(model(x), torch.nn.MaxPool2d(**args)(x), strict=True):
        assert got.equal(expected)
        assert got.stride() == expected.stride()


def test_it_refuses_what_it_was_not_generated_for(load, monkeypatch, cudnn):
    text, x = export_layer(CONV, SHAPE, H100), torch.zeros(SHAPE)
    with pytest.raises(ValueError, match="for CUDA tensors, not for cpu"):
        load(text).ModelNew()(x)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    with pytest.raises(ValueError, match=r"capability \(9, 0\), not \(8, 0\)"):
        load(text).check_device(torch.device("cuda"))

    kind = load(text, emulated=True).ModelNew
    assert list(inspect.signature(kind).parameters) == list(inspect.signature(torch.nn.Conv1d).parameters)
    changed = kind()
    changed.stride = (2,)
    mistakes = {
        "kernel_size=3, not": lambda: kind(32, 48, 5),
        "bias=True, not False": lambda: kind(bias=False),
        "stride=1, not": lambda: changed(x),
        "float32, not torch.float16": lambda: kind()(x.half()),
        "a parameter of .*float32.*not .*float16": lambda: kind().half()(x),
        "has 31 channels": lambda: kind()(x[:, 1:]),
        "takes 3 sizes": lambda: kind()(x[None]),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(ValueError, match=cause):
            mistake()
    with pytest.raises(NotImplementedError, match="forward pass only"):
        kind()(x).sum().backward()
    cudnn.allow_tf32 = False
    with pytest.raises(ValueError, match="allow_tf32 is off"):
        kind()(x)


@pytest.fixture
def cudnn():
    flags = torch.backends.cudnn
    before = flags.conv.fp32_precision, flags.rnn.fp32_precision
    yield flags
    flags.allow_tf32 = True
    flags.conv.fp32_precision, flags.rnn.fp32_precision = before


def test_it_reads_the_tf32_flag_that_cannot_raise(load, cudnn):
    model, x = load(export_layer(CONV, SHAPE, H100), emulated=True).ModelNew(), torch.zeros(SHAPE)
    cudnn.rnn.fp32_precision = "ieee"
    with pytest.raises(RuntimeError):
        bool(cudnn.allow_tf32)
    assert model(x).shape == (2, 48, 70)
    cudnn.conv.fp32_precision = "ieee"
    with pytest.raises(ValueError, match="generated for TF32"):
        model(x)


def test_only_a_forward_kernel_of_the_target_is_exported():
    with pytest.raises(ExportError, match="only a forward pass"):
        export_layer(*CONV.for_pass("grad_weight", SHAPE), H100)
    with pytest.raises(ExportError, match="nothing fused"):
        export_layer(replace(CONV, fusion=Fusion(input_dtype="float16")), SHAPE, H100)
    problem, config, shape = forward_case("wgmma")
    with pytest.raises(ExportError, match="no such kernel"):
        export_layer(problem, shape, TARGETS["A100"], config)
