"""Decides whether an inference request joins the queue or is passed on."""

from dataclasses import dataclass
from typing import Any

from controller.api.kserve import tensors
from controller.api.kserve.headers import ERRORS_AS_STATUS, headers_for_triton
from controller.api.kserve.passthrough import Passthrough
from controller.api.kserve.status import not_allowed
from controller.api.kserve.whisper import WhisperCall
from controller.service.accounts.entry import Entry
from controller.service.services import Services


@dataclass(frozen=True, slots=True)
class Router:
    services: Services
    passthrough: Passthrough

    def whisper_call(self, request: Any, context: Any, entry: Entry) -> WhisperCall | None:
        """None for a request that is only passed on. Raises for one that goes nowhere."""
        if tensors.uses_shared_memory(request) and not self.services.policy.current.grpc.allow_shared_memory:
            raise not_allowed("tensors in shared memory", "allow_shared_memory")
        replica = self.passthrough.replicas()[0]
        if replica.model and request.model_name != replica.model:
            return None
        if replica.layout is None:  # if no model is known either, this one may be Whisper
            raise self.services.dispatcher.unready()
        if replica.layout.extended and tensors.asks_for_description(request):
            return None
        headers = tuple(header for header in headers_for_triton(context) if header[0] != ERRORS_AS_STATUS)
        return WhisperCall(self.services, replica.layout, request, headers, entry)
