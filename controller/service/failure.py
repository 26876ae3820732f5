"""The exception that ends a request."""

from controller.core.outcome import Outcome


class RequestError(Exception):
    """Ends a request with `outcome`. The message names the cause and is safe to show to its client."""

    def __init__(
        self, outcome: Outcome, message: str, *, retry_after_s: float | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.outcome = outcome
        self.retry_after_s = retry_after_s
        self.code = code  # for programs, where the outcome alone says too little
