import math
from random import Random

import pytest

from kgen.generator import H100, STRATEGIES, TARGETS
from kgen.generator.formula import (
    Formula,
    UnknownTruthError,
    by_cases,
    cheapest,
    first_success,
    gcd,
    least,
    most,
    where,
)
from kgen.generator.geometry import compiled_output_shape, compiled_schedule, print_output_shape
from kgen.generator.plans import instantiate
from kgen.generator.printing import compile_function, print_body
from kgen.problems import Call, LayerError
from tests.support import SCALE, random_call, random_case


def printed(function, count):
    symbols = [Formula(f"a{index}") for index in range(count)]
    lines = print_body(function(*symbols), symbols, {})
    header = f"def printed({', '.join(symbol.text for symbol in symbols)}):"
    return compile_function("\n    ".join([header, *lines]))


OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: -a,
    lambda a, b: a // most(b, 1),
    lambda a, b: a % most(b, 1),
    lambda a, b: a << b % 5,
    lambda a, b: a >> b % 5,
    lambda a, b: a | b,
    lambda a, b: where((a < b) & (b != 3), a, b),
    lambda a, b: where((a >= b) | (a == 2), 7, b),
    lambda a, b: (a - b).bit_length(),
    lambda a, b: least(a, b, 9),
    gcd,
]


@pytest.mark.parametrize("seed", range(5))
def test_a_printed_formula_computes_what_python_does(seed):
    def program(*inputs):
        random, values = Random(seed), [*inputs, 0, 1, -1, 2, -5]
        for _ in range(300):
            values.append(random.choice(OPERATIONS)(random.choice(values), random.choice(values)))
        return tuple(values[-60:])

    function, random = printed(program, 3), Random(0)
    for _ in range(20):
        inputs = [random.randint(-9, 40) for _ in range(3)]
        assert function(*inputs) == program(*inputs)


def test_searches_nest_and_print():
    def program(total, limit):
        def attempt(halvings):
            size = limit >> halvings

            def waste(piece, kind):
                return where(piece * 3 > total, math.inf, -total % piece + size / 100)

            lowest, best = cheapest([(step != size, (most(size - step, 1), 4)) for step in range(3)], waste)
            return (lowest < math.inf) | (size <= 1), best

        return *first_success(attempt, 9, limit), *by_cases(
            lambda a, b: (1 if a else 2, 3 if b else 4), total > 9, True
        )

    function = printed(program, 2)
    for total in range(1, 40):
        for limit in (1, 2, 7, 100):
            assert function(total, limit) == program(total, limit)


def test_a_branch_on_a_size_is_refused():
    with pytest.raises(UnknownTruthError, match="use where"):
        max(Formula("length"), 3)


def random_shape(random, shape):
    limit = random.choice([9, 300, 10**5 if len(shape) == 3 else 500])
    channels = random.choice([shape[1], shape[1], random.randint(1, 300)])
    return (random.choice([1, random.randint(1, 70)]), channels, *(random.randint(1, limit) for _ in shape[2:]))


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_printed_schedule_is_the_strategys_own(name):
    random, compared = Random(0), 0
    for _ in range(math.ceil(5 * SCALE)):
        target = random.choice([H100, TARGETS["A10"]]) if name != "wgmma" else H100
        problem, config, shape = next(filter(None, (random_case(random, name, target) for _ in range(20))))
        strategy = instantiate(problem, config, target)
        for other in [shape, *(random_shape(random, shape) for _ in range(40))]:
            try:
                problem.layer.output_shape(other)
            except LayerError:
                continue
            strides = tuple(random.randint(1, 999) for _ in other)
            for call in (Call(other), Call(other, strides), Call(other, strides, 0)):
                geometry, launches = compiled_schedule(strategy, call)
                sizes, grids, scratch_bytes = geometry(call)
                expected = strategy.schedule(call)
                assert (sizes, scratch_bytes) == (expected.sizes.pack(), expected.scratch_bytes)
                assert [(each.kernel, grid) for each, grid in zip(launches, grids, strict=True) if grid[0]] == [
                    (each.kernel, each.grid) for each in expected.launches
                ]
                compared += 1
    assert compared > 50


def outcome(function, shape):
    try:
        return function(shape)
    except ValueError as error:
        return str(error)


def test_a_printed_output_shape_gives_the_layers_sizes_and_errors():
    random = Random(0)
    for _ in range(math.ceil(150 * SCALE)):
        problem, shape = random_call(random)
        layer = problem.layer
        function = compile_function(print_output_shape(layer))
        extremes = [(-1, *shape[1:]), (2**31, *shape[1:]), (*shape[:-1], 0), (*shape[:-1], 2**30), (*shape[:-1], 2**31)]
        for other in [*extremes, *(random_shape(random, shape) for _ in range(12))]:
            assert outcome(function, other) == outcome(layer.output_shape, other)
        with pytest.raises(LayerError, match="sizes, batch and channels first"):
            compiled_output_shape(layer)(shape[1:])
