"""A depthwise chain in float64: the range of each value goes through every expression and stage in turn."""

from collections.abc import Iterator

import torch

from kgen.check import reference
from kgen.check.intervals import Interval, evaluate, exactly
from kgen.check.pieces import Index, blocks
from kgen.check.reference import ADDITION, SPARE_ADDITIONS, Limits, Reference, limits_of, part_of
from kgen.check.reference_conv import ranges
from kgen.ops.chain import DepthwiseChain
from kgen.problems.pytorch_chain import cropped, padded, stage_operands


class ChainReference(Reference):
    @property
    def layer(self) -> DepthwiseChain:
        assert isinstance(self.problem.layer, DepthwiseChain)
        return self.problem.layer

    @property
    def piece_elements(self) -> int:
        return reference.LEAST_PIECE

    def limits(self, integers: bool, for_pytorch: bool = False) -> Iterator[Limits]:
        layer, dtype = self.layer, getattr(torch, self.problem.dtype)

        def as_stored(value: Interval) -> Interval:
            """PyTorch rounds each stage's input and output to the problem's dtype."""
            return value.hull(value.rounded(dtype)) if for_pytorch else value

        for rows in blocks(self.shape[0], self.shape[1], self.piece_elements // max(layer.lengths(self.shape[2]))):
            value = self._through_expression(0, exactly(self.tensors["x"][rows]), rows)
            for index, stage in enumerate(layer.stages):
                share = (stage.taps + SPARE_ADDITIONS) * ADDITION + self.last_place * for_pytorch
                sums = self._through_stage(index, as_stored(value), rows, share)
                sums = as_stored(sums).with_nan_spread() if for_pytorch else sums
                value = self._through_expression(index + 1, sums, rows)
            yield limits_of("y", rows, value, self.tensors["y"].dtype)

    def _through_expression(self, index: int, value: Interval, rows: Index) -> Interval:
        expression = self.layer.expressions[index]
        if expression is None:
            return value
        operands = [exactly(part_of(operand, rows)) for operand in expression.pick(self.tensors, f"e{index}_")]
        return evaluate(expression, value, operands)[0]

    def _through_stage(self, index: int, value: Interval, rows: Index, share: float) -> Interval:
        stage = self.layer.stages[index]
        centre, radius = (padded(stage, part) for part in value.centre_and_radius())
        conv = stage.as_conv(centre.shape[1]).row
        shape = (*centre.shape[:2], conv.output_length(centre.shape[2]))
        low, high, may_be_nan = (
            centre.new_empty(shape, dtype=kind) for kind in (torch.double, torch.double, torch.bool)
        )
        tensors = stage_operands(stage, index, centre, self.tensors, rows[1]) | {"y": low}
        for _, part, sums in ranges(conv, "forward", tensors, radius, share, self.piece_elements):
            low[part], high[part], may_be_nan[part] = sums.low, sums.high, sums.may_be_nan
        return Interval(cropped(stage, low), cropped(stage, high), cropped(stage, may_be_nan))
