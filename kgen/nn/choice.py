"""The public name of `refresh`, which makes live layers read the cache again."""

from kgen.selection.choice import refresh

__all__ = ["refresh"]
