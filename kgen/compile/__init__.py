"""The torch.compile backend. It wraps Inductor, and gives each layer and its elementwise neighbours to one kernel."""

from kgen.compile import inductor
from kgen.compile.entry import backend

__all__ = ["backend"]

inductor.announce_backend("kgen", f"{__name__}:backend")
