import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import kgen
from tests.nn.layers import assert_close, assert_same_training, conv, exact, network, pair, passes

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")


class Causal(nn.Conv1d):
    def __init__(self):
        super().__init__(4, 4, 3, padding=1)

    def forward(self, x, keep=-1):
        return super().forward(x)[..., :keep]


class Scaled(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, 2 * weight, bias)


class Standardised(nn.Conv1d):
    def forward(self, x):
        return F.conv1d(x, self.weight - self.weight.mean(), self.bias, self.stride, self.padding)


class Shifted(nn.MaxPool1d):
    def forward(self, x):
        return F.max_pool1d(x + 1, 3, 2, 1)


SUBCLASSES = {
    "forward": Causal,
    "_conv_forward": lambda: Scaled(4, 4, 3, padding=1),
    "functional": lambda: Standardised(4, 4, 3, padding=1),
    "pool": lambda: Shifted(3),
}


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def test_convert_changes_no_class_hook_or_parameter(strict, x, launched):
    model = network().to(strict)
    layers, parameters, text, seen = list(model), list(model.parameters()), repr(model), []
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(module))
    assert kgen.convert(kgen.convert(model)) is model
    model(x)
    assert (list(model), repr(model), seen, len(launched)) == (layers, text, layers[:1], 4)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert type(model[0]) is nn.Conv1d
    network().load_state_dict(model.state_dict())
    model.load_state_dict(network().state_dict())


def test_convert_takes_only_modules():
    with pytest.raises(TypeError, match="not function"):
        kgen.convert(lambda x: x)


@pytest.mark.parametrize("name", SUBCLASSES)
def test_subclasses(strict, x, launched, name):
    layer, reference = pair(SUBCLASSES[name](), strict)
    assert isinstance(layer, type(reference))
    assert type(layer).__name__ == type(reference).__name__
    assert_same_training(layer, reference, x)
    assert len(launched) == (2 if name == "pool" else 3)


@pytest.mark.parametrize("clone", [copy.deepcopy, copy.copy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_copies_stay_converted(strict, x, launched, clone):
    model, reference = pair(nn.Sequential(conv(), *(make() for make in SUBCLASSES.values())), strict)
    model(x)
    launched.clear()
    assert_close(clone(model)(x), reference(exact(x)))
    assert len(launched) == 5


NORMS = {
    "weight": (nn.utils.weight_norm, nn.utils.remove_weight_norm),
    "spectral": (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
    "parametrised weight": (parametrizations.weight_norm, lambda m: parametrize.remove_parametrizations(m, "weight")),
    "parametrised spectral": (
        parametrizations.spectral_norm,
        lambda m: parametrize.remove_parametrizations(m, "weight"),
    ),
}


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize("make", [conv, Causal])
@pytest.mark.parametrize("norm", NORMS)
def test_norms_and_their_removal(strict, x, launched, norm, make, convert_first):
    apply, remove = NORMS[norm]
    layer = kgen.convert(apply(kgen.convert(make()) if convert_first else make())).to(strict)
    reference = apply(make()).double()
    reference.load_state_dict(layer.state_dict())
    assert type(layer).__name__ == type(reference).__name__
    assert_same_training(layer, reference, x, 1e-4)
    remove(layer), remove(reference)
    assert type(layer).__name__ == type(reference).__name__
    assert_close(copy.deepcopy(layer)(x), reference(exact(x)), 1e-4)
    assert len(launched) == 4


def test_converting_a_parametrised_copy_leaves_the_original(strict, x, launched):
    layer = parametrizations.weight_norm(conv()).to(strict)
    kgen.convert(copy.deepcopy(layer))
    layer(x)
    assert not launched


def test_a_subclass_without_its_bases_attributes(strict, x, launched):
    class Bare(nn.MaxPool1d):
        def __init__(self):
            nn.Module.__init__(self)

        def forward(self, x):
            return F.max_pool1d(x, 3, 2, 1)

    assert torch.equal(kgen.convert(Bare())(x), Bare()(x))
    assert len(launched) == 1


def test_lazy_modules(strict, x, launched):
    layer = kgen.convert(nn.LazyConv1d(4, 3, padding=1, device=strict))
    assert_close(layer(x), F.conv1d(x, layer.weight, layer.bias, padding=1))
    assert (type(layer), len(launched)) == (nn.Conv1d, 1)


def test_enabled_takes_over_functions_and_modules(strict, x, launched):
    layer = conv().to(strict)

    def calls():
        return [
            layer(x),
            torch.conv1d(input=x, weight=layer.weight, bias=layer.bias, padding=1),
            F.avg_pool1d(x, 3, 2, 1),
            F.max_pool1d(x, 3, 2, 1),
            torch.max_pool1d(x, 3, 2, 1),
            *F.max_pool1d(x, 3, 2, 1, return_indices=True),
            *F.max_pool1d_with_indices(x, 3, 2, 1),
        ]

    with kgen.enabled():
        got = calls()
    assert_close(got, calls())
    assert len(launched) == 7


def test_falling_back_under_enabled_happens_once(strict, x, launched, monkeypatch):
    model, reference = pair(network(), strict)
    with kgen.enabled(), kgen.enabled():
        assert_close(model(x), reference(exact(x)))
        assert len(launched) == 4
        with pytest.raises(RuntimeError, match="channels"):
            model(x[:, :3])
        monkeypatch.setenv("KGEN_DISABLE", "1")
        assert len(kgen.explain(model, x).rows) == 4
    assert len(launched) == 4


def test_other_modes_do_not_stop_kernels_and_see_every_call(strict, x, launched):
    class Names(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            names.append(func.__name__)
            return func(*args, **(kwargs or {}))

    names, layer, double = [], kgen.nn.AvgPool1d(3, 2, 1), x.double()
    with torch.device(strict), Names():
        layer(x), layer(double)
    assert (len(launched), names) == (1, ["avg_pool1d"] * 2)


class Filter(nn.Module):
    """Calls only functions, and changes their results in place."""

    def __init__(self, checkpointed=None):
        super().__init__()
        self.weight, self.checkpointed = nn.Parameter(torch.randn(4, 4, 3)), checkpointed

    def smooth(self, x):
        return F.avg_pool1d(F.conv1d(x, self.weight, padding=1).relu_(), 3, 2, 1).mul_(2)

    def forward(self, x):
        return (
            self.smooth(x) if self.checkpointed is None else checkpoint(self.smooth, x, use_reentrant=self.checkpointed)
        )


@pytest.mark.parametrize("checkpointed", [None, False, True])
def test_functions_are_converted_but_not_those_of_a_copy(strict, x, launched, checkpointed):
    plain = Filter(checkpointed).to(strict)
    converted = kgen.convert(copy.deepcopy(plain))
    (plain(x.requires_grad_()).sin() + converted(x).sin() + plain(x).sin()).sum().backward()
    assert_close(2 * converted.weight.grad, plain.weight.grad)
    assert sorted(passes(launched))[-3:] == ["grad_input", "grad_input", "grad_weight"]
    assert len(launched) == {None: 5, False: 6, True: 7}[checkpointed]


def test_a_copy_in_another_thread_is_not_converted(strict, x, launched):
    plain = network().to(strict)
    losses = []
    for model in (kgen.convert(copy.deepcopy(plain)), plain):  # two new threads number their nodes alike
        with ThreadPoolExecutor(1) as pool:
            losses.append(pool.submit(model, x).result().sum())
    sum(losses).backward()
    assert len(launched) == 9


def test_a_converted_model_is_freed_without_the_garbage_collector(strict, x):
    model = kgen.convert(network().to(strict))
    model(x).sum().backward()
    weight = weakref.ref(model[0].weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_pickled_model_runs_kernels_in_a_new_process(strict, tmp_path):
    torch.save(kgen.convert(network().to(strict)), tmp_path / "model.pt")
    program = f"""
import sys, torch
with torch.profiler.profile() as profile:
    torch.load(sys.argv[1], weights_only=False)(torch.randn(2, 4, 19, device="{strict}"))
assert sum(event.name.startswith("kgen::") for event in profile.events()) == 4
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.pt"], check=True)
