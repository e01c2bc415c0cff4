class Error(RuntimeError):
    """`kind` is the cause, such as "rank_lost" or "timed_out", and `rank` the team's rank at fault."""

    def __init__(self, message: str, kind: str = "invalid_argument", rank: int | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.rank = rank


class Unfinished(Error, TimeoutError):
    """A wait has run out of time. Gloo raises a RuntimeError for that, and Python a TimeoutError."""

    def __init__(self, seconds: float | None) -> None:
        super().__init__(f"dpucoll: the operation has not finished after {seconds} s; `dpucoll status` shows why")
        self.kind = "timed_out"
