class Error(RuntimeError):
    """`kind` is the cause, such as "rank_lost" or "timed_out", and `rank` the team's rank at fault."""

    def __init__(self, message: str, kind: str = "invalid_argument", rank: int | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.rank = rank
