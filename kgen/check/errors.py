"""What a check raises. It crosses from workers to a caller that may not have imported torch."""


class WrongResult(AssertionError):
    """A kernel gave a wrong element, or wrote outside its outputs."""
