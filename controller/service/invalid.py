"""The exception that ends a request through its client's fault."""

from controller.core.outcome import Outcome
from controller.service.failure import RequestError


class InvalidRequestError(RequestError):
    """`param` names the field at fault, and `code` the kind of fault, as in OpenAI's error body."""

    code: str

    def __init__(
        self, message: str, *, param: str | None = None, code: str = "invalid_value", status: int = 400
    ) -> None:
        super().__init__(Outcome.INVALID, message, code=code)
        self.param = param
        self.status = status
