"""A fused expression as lines of C, sorted by how often they run."""

from kgen.generator.render import C_TYPES
from kgen.ops import Expression, FusedOperand
from kgen.ops.elementwise import ELEMENTWISE

IDENTITY = Expression((), (), (("x", "float32"),))

_NOT_FINITE = {"inf": "0x7F800000u", "-inf": "0xFF800000u", "nan": "0x7FFFFFFFu"}


class ExpressionCode:
    """What lib/expression.jinja renders. Operand i is read through the pointer named `prefix` and i.

    What does not vary with the position is computed once for each row. The rest runs for each element.
    """

    def __init__(self, expression: Expression | None, prefix: str) -> None:
        self.expression = expression = expression or IDENTITY
        operands = [(f"a{index}", f"{prefix}{index}", each) for index, each in enumerate(expression.operands)]
        self.c_types = {pointer: c_type(each.dtype) for _, pointer, each in operands}
        self.row_loads = [(name, pointer, each.axes) for name, pointer, each in operands if "l" not in each.axes]
        self.streams: list[tuple[str, str, FusedOperand]] = [each for each in operands if "l" in each[2].axes]
        self.by_item = any("n" in axes for _, _, axes in self.row_loads)

        self.has_steps = bool(expression.steps)
        self.row_steps: list[tuple[str, str]] = []
        self.element_steps: list[tuple[str, str, str]] = []  # the third part names a function that works in place
        for index, (op, *args) in enumerate(expression.steps):
            name, elementwise = f"v{index}", ELEMENTWISE[op]
            if "l" not in expression.axes_of[name]:
                self.row_steps.append((name, elementwise.cuda.format(*map(self._in_row, args))))
            elif elementwise.cuda_array:
                self.element_steps.append((name, self._in_element(args[0]), elementwise.cuda_array))
            else:
                self.element_steps.append((name, elementwise.cuda.format(*map(self._in_element, args)), ""))
        self.results = [self._in_element(value) for value, _ in expression.results]

    @property
    def instructions(self) -> int:
        """Roughly how many it takes for each element, the loads of its operands included."""
        return self.expression.instructions + 2 * len(self.streams)

    @property
    def row_registers(self) -> int:
        """How many of a row's values the code for each element reads."""
        axes, expression = self.expression.axes_of, self.expression
        steps = (step for index, step in enumerate(expression.steps) if "l" in axes[f"v{index}"])
        used = {*(arg for step in steps for arg in step[1:]), *(value for value, _ in expression.results)}
        return sum("l" not in axes.get(value, "l") for value in used)

    @property
    def row_instructions(self) -> int:
        """Roughly how many it takes once for each row."""
        every = sum(ELEMENTWISE[step[0]].instructions for step in self.expression.steps)
        return every - self.expression.instructions + 2 * len(self.row_loads)

    def _in_element(self, value: str) -> str:
        """A value as the code for element i names it."""
        axes = self.expression.axes_of.get(value)
        if axes is None:
            return self._in_row(value)
        return "x[i]" if value == "x" else f"{value}.at[i]" if "l" in axes else f"rows[i * ROW_STEP].{value}"

    def _in_row(self, value: str) -> str:
        if value in self.expression.axes_of:
            return value
        if value in _NOT_FINITE:
            return f"__uint_as_float({_NOT_FINITE[value]})"
        return f"({value}f)" if value.startswith("-") else f"{value}f"


def c_type(dtype: str) -> str:
    return "bool" if dtype == "bool" else C_TYPES[dtype]
