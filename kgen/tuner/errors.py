"""What tuning raises. These cross from workers to a caller that may not have imported torch."""


class TuneError(RuntimeError):
    """A layer cannot be tuned or timed here."""


class WorkerLost(RuntimeError):
    """The worker process died, or is no longer fit for use. The next call starts another."""


class WorkerHung(WorkerLost):
    """The worker did not answer in time, and was killed."""
