"""The public name of the check that every candidate passes."""

from kgen.check.checker import check
from kgen.check.errors import WrongResult

__all__ = ["WrongResult", "check"]
