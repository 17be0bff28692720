"""What tuning raises. It crosses from workers to a caller that may not have imported torch."""


class TuneError(RuntimeError):
    """A layer cannot be tuned or timed here."""
