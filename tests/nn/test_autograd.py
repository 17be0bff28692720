import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import kgen
from tests.nn.layers import assert_close, assert_same_training, conv, exact, network, pair, passes, results
from tests.nn.test_conversion import Shifted


def test_only_needed_gradients_are_computed(strict, x, launched):
    layer, reference = pair(conv(), strict)

    def launches(run):
        launched.clear()
        run()
        return passes(launched)[1:]

    assert launches(lambda: layer(x).sum().backward()) == ["grad_weight"]
    x.requires_grad_()
    assert launches(lambda: torch.autograd.grad(layer(x).sum(), x)) == ["grad_input"]
    assert launches(lambda: torch.autograd.grad(layer(x).sum(), layer.weight)) == ["grad_weight"]
    assert launches(lambda: layer(x).sum().backward(inputs=[x])) == ["grad_input"]
    assert launches(lambda: torch.autograd.grad(layer(x).sum(), layer.bias)) == []
    assert_close(*(torch.autograd.grad(m(t).sin().sum(), m.bias) for m, t in ((layer, x), (reference, exact(x)))))


@pytest.mark.parametrize("index", [0, 2, 3, 4])
def test_output_gradients_of_any_strides(strict, x, index):
    layer, reference = pair(network()[index], strict)
    inputs = [x.requires_grad_(), *layer.parameters()]
    references = [exact(x), *reference.parameters()]
    y, expected = layer(x), reference(references[0])
    dense = torch.randn_like(y)
    zeros = torch._efficientzerotensor(y.shape, device=strict)
    for dy in (dense[:1, :, :1].expand_as(y), dense.mT.contiguous().mT, torch._neg_view(dense), zeros):
        got = torch.autograd.grad(y, inputs, dy, retain_graph=True)
        assert_close(got, torch.autograd.grad(expected, references, exact(dy + dense * 0), retain_graph=True))


def penalty_gradients(model, x):
    x = x.detach().requires_grad_()
    inputs = [x, *model.parameters()]
    first = torch.autograd.grad(model(x).sin().sum(), inputs, create_graph=True)
    return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)


@pytest.mark.parametrize("make", [network, lambda: nn.Conv1d(4, 2, 4, padding="same", padding_mode="reflect")])
def test_double_backward(strict, x, make):
    model, reference = pair(make(), strict)
    assert_close(penalty_gradients(model, x), penalty_gradients(reference, exact(x)), 1e-3)


@pytest.mark.parametrize("make", [network, lambda: nn.Conv1d(4, 2, 4, padding="same", padding_mode="circular")])
def test_batched_gradients(strict, x, make):
    model, reference = pair(make(), strict)
    x = x[:1, :, :5].clone()
    functional = torch.autograd.functional
    assert_close(functional.jacobian(model, x, vectorize=True), functional.jacobian(reference, exact(x)))
    got = functional.hessian(lambda x: model(x).sin().sum(), x, vectorize=True)
    assert_close(got, functional.hessian(lambda x: reference(x).sin().sum(), exact(x), vectorize=True))


def test_outputs_can_be_modified_in_place(strict, x):
    layers = [layer for layer in network() if not isinstance(layer, nn.Tanh)]
    model = nn.Sequential(*(step for layer in layers for step in (layer, nn.LeakyReLU(0.5, inplace=True))))
    assert_same_training(*pair(model, strict), x)


def test_an_unbatched_output_of_no_grad_can_be_modified_with_grad(strict, x):
    with torch.no_grad():
        y = kgen.nn.MaxPool2d(2)(x)
    shift = torch.zeros((), device=strict, requires_grad=True)
    assert torch.autograd.grad(y.add_(shift).sum(), shift)[0] == y.numel()


def test_a_max_pool_saves_one_byte_for_each_output_in_place_of_indices(strict, x):
    y = kgen.nn.MaxPool2d(2)(x.requires_grad_())
    assert [tensor.nbytes for tensor in y.grad_fn.saved_tensors] == [x.nbytes, y.numel()]


def test_training_with_indices(strict, x):
    layer, reference = pair(nn.MaxPool1d(3, 2, 1, return_indices=True), strict)
    source = exact(x.requires_grad_())
    (y, indices), (expected, expected_indices) = layer(x), reference(source)
    assert torch.equal(indices.cpu(), expected_indices) and not indices.requires_grad
    assert_close(torch.autograd.grad(y.sin().sum(), x), torch.autograd.grad(expected.sin().sum(), source))


def test_saved_tensors_may_come_back_with_other_strides(strict, x):
    model, reference = pair(network(), strict)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.mT.contiguous(), lambda tensor: tensor.mT):
        got = results(model, x)
    assert_close(got, results(reference, exact(x)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(strict, x, reentrant):
    model, reference = pair(network(), strict)
    checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).sin().sum().backward()
    reference(exact(x)).sin().sum().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


@pytest.mark.parametrize("mode", ["replicate", "reflect"])
def test_deterministic_mode_repeats_bit_for_bit(device, mode):
    model = nn.Sequential(nn.Conv1d(4, 2, 4, padding="same", padding_mode=mode), nn.Unflatten(2, (4, 4, 4)))
    model, reference = pair(model.append(nn.AvgPool3d(2)), device)
    x = torch.randn(2, 4, 64, device=device)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = results(model, x), results(model, x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    assert_close(first, results(reference, exact(x)))


def test_distributed_data_parallel(strict, x, tmp_path, launched, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, reference = pair(network(), strict)
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model)
        for _ in range(2):
            parallel(x).sin().sum().backward()
            reference(exact(x)).sin().sum().backward()
        del parallel  # if it outlives the group, it joins gloo's thread with the GIL held, and now and then hangs
    finally:
        torch.distributed.destroy_process_group()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    assert passes(launched).count("grad_weight") == 4


def test_a_model_trains_to_pytorchs_loss_curve(strict):
    def curve(model):
        optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5), []
        for batch in batches:
            loss = nn.functional.mse_loss(model(batch), batch[..., :11])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())
        return torch.stack(losses)

    batches = (torch.randn(30, 4, 4, 1) + 0.1 * torch.randn(30, 4, 4, 19)).to(strict)  # the same on every device
    reference = network().to(strict)
    got = curve(kgen.convert(copy.deepcopy(reference)))
    assert_close(got, curve(reference), 1e-4)
    assert got[-5:].mean() < got[:5].mean() / 2


@pytest.mark.parametrize("backward_inside", [False, True])
def test_a_checkpoint_under_enabled_recomputes_what_it_ran(strict, x, launched, backward_inside):
    model = network().append(Shifted(3)).to(strict)
    expected = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x)
    kgen.convert(model[-1])
    with kgen.enabled():
        loss = checkpoint(model, x, use_reentrant=False).sin().sum()
    with kgen.enabled() if backward_inside else contextlib.nullcontext():
        assert_close(torch.autograd.grad(loss, x), expected)
    assert passes(launched).count("grad_input") == 5
    assert len(launched) == (15 if backward_inside else 11)  # outside, only the converted layer recomputes on kgen


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("index", [0, 2])
def test_saved_tensors_that_come_back_changed_are_refused(strict, x, index, create_graph):
    layer = kgen.convert(network()[index]).to(strict)
    for change in (torch.Tensor.half, lambda tensor: torch.cat([tensor, tensor])):
        with torch.autograd.graph.saved_tensors_hooks(change, lambda tensor: tensor):
            y = layer(x.requires_grad_())
        with pytest.raises(RuntimeError):
            torch.autograd.grad(y.sum(), x, create_graph=create_graph)


@pytest.mark.parametrize("index", [0, 2, 4])
def test_a_missing_gradient_stays_missing(strict, x, index):
    layer = kgen.convert(network()[index]).to(strict)
    other = torch.ones((), device=strict, requires_grad=True)
    checkpoint(lambda used, unused: used * 2, other, layer(x.requires_grad_()), use_reentrant=True).backward()
    assert [each.grad for each in (x, *layer.parameters())] == [None] * (3 if index == 0 else 1)


@pytest.mark.parametrize("name", ["AvgPool1d", "MaxPool1d"])
def test_a_pools_second_gradient_is_zeros(strict, x, name):
    y = getattr(kgen.nn, name)(3, 2, 1)(x.requires_grad_())
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert torch.equal(torch.autograd.grad(first.square().sum(), x)[0], torch.zeros_like(x))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("changes", [{"padding": "same"}, {"padding": "same", "padding_mode": "circular"}])
def test_an_input_that_pytorch_pads_first_may_be_modified(strict, x, changes):
    def gradient(layer, x):
        h = x.requires_grad_() * 1
        h += layer(h)
        return torch.autograd.grad(h.sin().sum(), x)

    layer, reference = pair(nn.Conv1d(4, 4, 4, **changes), strict)
    assert_close(gradient(layer, x), gradient(reference, exact(x)))
