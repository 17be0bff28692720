"""Convolutions and their input gradients of thin layers, nearly all on the float32 units."""

from typing import Any

from kgen.generator.conv.direct.across import Across
from kgen.generator.conv.direct.channels import Channels
from kgen.generator.conv.direct.frames import Frames
from kgen.generator.conv.direct.funnel import Funnel
from kgen.generator.conv.direct.gather import Gather
from kgen.generator.conv.direct.groups import Groups
from kgen.generator.conv.direct.large import Banded, Large
from kgen.generator.conv.direct.planes import Planes
from kgen.generator.conv.direct.scatter import Scatter
from kgen.generator.conv.direct.small import Small
from kgen.generator.conv.direct.stream import Stream
from kgen.generator.conv.direct.toeplitz import Toeplitz
from kgen.generator.conv.direct.window import Window
from kgen.generator.strategy import Strategy

STRATEGIES: tuple[type[Strategy[Any]], ...] = (
    Gather,
    Window,
    Stream,
    Across,
    Frames,
    Channels,
    Planes,
    Banded,
    Large,
    Scatter,
    Funnel,
    Groups,
    Toeplitz,
    Small,
)
