"""The public name of `refresh`, which makes live layers read the cache again."""

from kgen.selection.winners import refresh

__all__ = ["refresh"]
