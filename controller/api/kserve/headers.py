"""A call's metadata: what the door reads of it, and what goes on to Triton."""

from typing import Any

from controller.backends.triton_relay import Headers
from controller.service.entrance.access import KEY_HEADERS

ERRORS_AS_STATUS = "triton_grpc_error"
_KEPT_BACK = frozenset({"user-agent", *KEY_HEADERS})


def text_headers(context: Any) -> dict[str, str]:
    return {key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)}


def headers_for_triton(context: Any) -> Headers:
    """The client's own, such as a restricted protocol's key or a trace's parent, but never its API key."""
    sent = context.invocation_metadata() or ()
    return tuple(
        (key, value)
        for key, value in sent
        if key not in _KEPT_BACK and not key.startswith(("grpc-", "sec-websocket-"))
    )
