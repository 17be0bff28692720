"""The tensors, the prologue and the epilogue of a pool's kernel, as pool/fusion.jinja needs them."""

from dataclasses import dataclass, replace
from functools import lru_cache

from kgen.generator.expression import ExpressionCode
from kgen.generator.io import FusedIo
from kgen.generator.sizes import ceil_div, round_up
from kgen.ops import ITEM_SIZE
from kgen.problems import Problem


@dataclass(frozen=True)
class StagedTensor:
    """A further tensor that a staged kernel keeps in shared memory, in a box like its first result's."""

    name: str
    item_size: int
    bytes_before: int  # of one element of each such tensor that comes before it
    written: bool


class PoolIo(FusedIo):
    def __init__(self, problem: Problem) -> None:
        fusion = problem.fusion
        if problem.pass_ == "grad_input":
            super().__init__(fusion, problem.dtype, {"dy": "T", "offsets": "Offset"}, "dx")
        else:
            super().__init__(fusion, problem.dtype, {"x": "X"})
            self.pointers += [("indices", "i64"), ("offsets", "Offset")]
        if fusion.prologue:  # its full-size operands lie as the input does
            operands = (replace(e, layout=problem.layout) if e.is_full else e for e in fusion.prologue.operands)
            self.prologue = ExpressionCode(replace(fusion.prologue, operands=tuple(operands)), "p")

        self.x_size = ITEM_SIZE[fusion.input_dtype or problem.dtype]
        self.result_sizes = [ITEM_SIZE[dtype] for dtype in self.result_dtypes]
        alike = [
            (name, ITEM_SIZE[each.dtype], False)
            for _, name, each in self.epilogue.streams
            if each.is_full and each.layout == problem.output_layout
        ]
        results = [(name, size, True) for (name, _), size in zip(self.results, self.result_sizes, strict=True)]
        # Whether the epilogue must know an element's item, channel or position, and not just its index.
        self.reads_place = bool(self.epilogue.row_loads) or len(alike) < len(self.epilogue.streams)
        self.staged: list[StagedTensor] = []
        self.staged_size = 0  # of one element of each
        for name, size, written in alike + results[1:]:
            self.staged.append(StagedTensor(name, size, self.staged_size, written))
            self.staged_size += size

    @property
    def tensors(self) -> str:
        return super().tensors.removesuffix("}") + ", channel_count(n)}"

    def staged_elements(self, box_elements: int) -> int:
        """The room for a box of each of `staged`. It may grow to whole 16-byte chunks at both ends."""
        return round_up(box_elements + 32, 16) if self.staged else 0


def operand_size(code: ExpressionCode) -> int:
    """The bytes that an expression loads for each element."""
    return sum(ITEM_SIZE[each.dtype] for _, _, each in code.streams)


def operand_words(code: ExpressionCode, run: int) -> int:
    """The registers that hold an expression's operands for `run` neighbouring elements."""
    return sum(ceil_div(run * ITEM_SIZE[each.dtype], 4) for _, _, each in code.streams)


pool_io = lru_cache(maxsize=1024)(PoolIo)
