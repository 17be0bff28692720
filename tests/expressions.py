"""Fused expressions for tests: written out, or drawn at random."""

from kgen.ops import DTYPES, LAYOUTS, Expression, FusedOperand, Fusion
from kgen.ops.elementwise import ELEMENTWISE
from kgen.ops.fusion import AXES, FUSED_DTYPES, constant

# What models use. Random steps are drawn as well, but those often lose the input or overflow.
IDIOMS = (
    "gt {x} 0; mul {x} 0.1; where {0} {x} {1}",
    "mul {x} {a}; sin_squared {0}; mul {1} {b}; add {x} {2}",
    "mul {x} {a}; add {0} {b}",
    "where {a} {x} 0",
    "add {x} {a}",
    "add {x} {a}",
    "mul {x} {a}",
    "add {x} 1",
    *(f"{op} {{x}}" for op in ("relu", "silu", "gelu", "gelu_tanh", "tanh", "sigmoid", "cos")),
)


def parse_steps(text):
    """Steps separated by semicolons, whose numbers may be written in any form."""

    def word(token):
        return constant(float(token)) if token[0] in "-0123456789" else token

    return tuple(tuple(map(word, step.split())) for step in text.split(";") if step.strip())


def expression(text, *operands, dtype="float32", results=None):
    """Its result is the last step's value, unless `results` are given. An operand is "axes [dtype [layout]]"."""
    steps = parse_steps(text)
    described = tuple(FusedOperand(*(each if " " in each else f"{each} float32").split(" ")) for each in operands)
    return Expression(described, steps, results or ((f"v{len(steps) - 1}" if steps else "x", dtype),))


def random_expression(random, dtypes, layouts=LAYOUTS[:1], axes=(*AXES, "c", "c", "ncl", "ncl", "ncl")):
    """It has one result for each of `dtypes`, and the first depends on x."""
    operands, steps, value = [], [], "x"

    def operand():
        along = random.choice(axes)
        layout = random.choice(layouts) if along == "ncl" else "contiguous"
        operands.append(FusedOperand(along, random.choice((*DTYPES, *FUSED_DTYPES)), layout))
        return f"a{len(operands) - 1}"

    def anything():
        earlier = ["x", *(f"v{index}" for index in range(len(steps)))]
        return random.choice([operand, lambda: random.choice(earlier), lambda: constant(random.randint(-6, 6) / 2)])()

    for _ in range(random.randint(1, 3)):
        if random.random() < 0.65:
            idiom = random.choice(IDIOMS)
            names = {name: operand() for name in "ab" if f"{{{name}}}" in idiom}
            steps += parse_steps(idiom.format(*(f"v{len(steps) + i}" for i in range(3)), x=value, **names))
        else:
            op = random.choice(list(ELEMENTWISE))
            args = [value, *(anything() for _ in range(ELEMENTWISE[op].arity - 1))]
            steps += [(op, *random.sample(args, len(args))), ("add", f"v{len(steps)}", value)]
        value = f"v{len(steps) - 1}"
    values = [value, *(random.choice(["x", *(f"v{index}" for index in range(len(steps)))]) for _ in dtypes[1:])]
    return Expression(tuple(operands), tuple(steps), tuple(zip(values, dtypes, strict=True)))


def random_fusion(random, problem):
    """For any pass of a convolution or a pool. Now and then it fuses nothing."""
    dtype = problem.dtype
    others = [other for other in DTYPES if other != dtype]
    results = [random.choice([dtype, dtype, *FUSED_DTYPES]) for _ in range(random.choice([1, 1, 1, 2, 3]))]
    layouts = LAYOUTS
    if problem.pass_ == "grad_weight":
        results, layouts = [random.choice(DTYPES)], LAYOUTS[:1]
    takes_prologue = problem.layer.takes_prologue(problem.pass_)
    return Fusion(
        random_expression(random, [dtype]) if takes_prologue and random.random() < 0.55 else None,
        random_expression(random, results, layouts) if random.random() < 0.75 else None,
        random.choice(others) if takes_prologue and random.random() < 0.2 else None,
        random.choice(others) if problem.layer.args().get("bias") and random.random() < 0.2 else None,
    )
