"""Which ATen ops an expression can compute, and their steps. Inductor has decomposed most others into these.

As in Inductor's own kernels, values stay in float32, so a cast between floating-point types is no step.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from kgen.compile.inductor import real_tensors
from kgen.compile.nodes import CAST, aten, dtype_name, fake, is_ordinary, prims
from kgen.ops.elementwise import ELEMENTWISE
from kgen.ops.fusion import FUSED_DTYPES, constant

Step = Callable[..., str]  # adds an op and its arguments to an expression, and names its value
Rule = Callable[..., str]  # takes a Step, then the ATen op's arguments as an expression's values

ZERO, ONE = constant(0), constant(1)
_COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
_BITWISE = ("not", "and", "or", "xor")
_FILLS = {aten.full.default: 1, aten.scalar_tensor.default: 0}  # and which argument is the value


def _single(op: str) -> Rule:
    return lambda step, *args: step(op, *args)


def _scaled(op: str) -> Rule:
    return lambda step, a, b, alpha=ONE: step(op, a, b if alpha == ONE else step("mul", b, alpha))


def _overloads(name: str) -> list[Any]:
    """Those that take tensors and numbers, and no option."""
    packet = getattr(aten, name, None)
    plain = ("default", "self", "Tensor", "Scalar", "Tensor_Scalar", "Tensor_Tensor")
    overloads = [getattr(packet, each) for each in plain if packet and each in packet.overloads()]
    return [each for each in overloads if torch.Tag.pointwise in each.tags]


_BY_NAME: dict[str, Rule] = {
    **{op: _single(op) for op in ELEMENTWISE if op != "gelu"},  # ATen's takes an option, and arrives in parts
    **{f"bitwise_{op}": _single(f"logical_{op}") for op in _BITWISE},
    "add": _scaled("add"),
    "sub": _scaled("sub"),
    "clamp_min": _single("maximum"),
    "clamp_max": _single("minimum"),
    "addcmul": lambda step, a, b, c, value=ONE: _scaled("add")(step, a, step("mul", b, c), value),
    "isnan": lambda step, a: step("ne", a, a),
    "isinf": lambda step, a: step("eq", step("abs", a), constant(math.inf)),
    "exp2": lambda step, a: step("pow", constant(2), a),
    "log2": lambda step, a: step("mul", step("log", a), constant(1 / math.log(2))),
    "log10": lambda step, a: step("mul", step("log", a), constant(1 / math.log(10))),
}
_RULES: dict[Any, Rule] = {target: rule for name, rule in _BY_NAME.items() for target in _overloads(name)}
_RULES[prims.fma.default] = lambda step, a, b, c: step("add", step("mul", a, b), c)

_COMPARES = {target for name in _COMPARISONS for target in _overloads(name)}
_LOGICAL = [f"{kind}_{op}" for kind in ("logical", "bitwise") for op in _BITWISE]
_GIVE_TRUTH_VALUES = {
    target for name in (*_COMPARISONS, *_LOGICAL, "isnan", "isinf", "where", "mul") for target in _overloads(name)
}


def is_elementwise(node: Node) -> bool:
    """Whether `translate` takes it."""
    is_copy = node.target in (CAST, aten.clone.default)
    if not (is_copy or node.target in _RULES) or not is_ordinary(node) or dtype_name(node) not in FUSED_DTYPES:
        return False
    tensors = node.all_input_nodes
    if not all(map(is_ordinary, tensors)):
        return False
    if is_copy:
        return dtype_name(tensors[0]) in FUSED_DTYPES
    if not all(isinstance(each, Node | int | float) for each in (*node.args, *node.kwargs.values())):
        return False
    if dtype_name(node) == "bool":  # float32 cannot compare large integers, and a sum of truth values is their "or"
        return node.target in _GIVE_TRUTH_VALUES and all(dtype_name(each) in FUSED_DTYPES for each in tensors)
    return True


def filled_with(node: Node) -> str | None:
    """The number that a constant tensor holds everywhere."""
    if node.target not in _FILLS or dtype_name(node) not in FUSED_DTYPES:
        return None
    number = node.args[_FILLS[node.target]]
    return _rounded(number, dtype_name(node)) if isinstance(number, int | float) else None


def translate(node: Node, step: Step, value_of: Callable[[Node], str]) -> str:
    """Adds the node's steps to an expression, and names its value."""
    source = node.all_input_nodes[0]
    if node.target in (CAST, aten.clone.default):
        to_truth_value = dtype_name(node) == "bool" and dtype_name(source) != "bool"
        return step("ne", value_of(source), ZERO) if to_truth_value else value_of(source)
    # PyTorch compares in the tensor's type: a float16 0.1 equals the number 0.1.
    number_type = dtype_name(source) if node.target in _COMPARES and fake(source).is_floating_point() else "float32"

    def value(argument: Any) -> str:
        return value_of(argument) if isinstance(argument, Node) else _rounded(argument, number_type)

    return _RULES[node.target](step, *map(value, node.args), **{key: value(arg) for key, arg in node.kwargs.items()})


def _rounded(number: float, dtype: str) -> str:
    if dtype in ("float16", "bfloat16") and number:
        with real_tensors():
            number = torch.tensor(number, dtype=torch.float64, device="cpu").to(getattr(torch, dtype)).item()
    return constant(bool(number) if dtype == "bool" else number)
