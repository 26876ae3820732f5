"""The HTTP application on a loopback port, over the real dispatcher, with the official SDK as its client."""

import warnings
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
import openai

from controller.api.app import create_app
from controller.api.connections import Listening, Runner
from controller.core.orders import OrderName
from controller.core.settings import Settings
from controller.policy import Policy
from controller.service.dispatcher import Dispatcher
from controller.service.live_policy import LivePolicy
from controller.service.models import Models
from controller.service.services import Services
from controller.telemetry.log import log_requests

TRANSCRIPTIONS = "/v1/audio/transcriptions"


@dataclass
class Served:
    backend: object
    dispatcher: Dispatcher
    port: int
    sdk: openai.AsyncOpenAI
    http: aiohttp.ClientSession
    services: Services
    grpc_port: int | None

    async def transcribe(self, content, **fields):
        return await self.sdk.audio.transcriptions.create(file=content, **{"model": "whisper-1"} | fields)

    async def translate(self, content, **fields):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # OpenAI is retiring it
            sending = self.sdk.audio.translations.create(file=content, **{"model": "whisper-1"} | fields)
        return await sending

    async def post(self, content, fields=(), *, route=TRANSCRIPTIONS, headers=None):
        """Send fields just as given, after the file. Returns the response with its body read."""
        form = aiohttp.FormData(default_to_multipart=True)
        if content is not None:
            form.add_field("file", content, filename="clip.txt", content_type="text/plain")
        for name, value in fields.items() if isinstance(fields, dict) else fields:
            form.add_field(name, value)
        response = await self.http.post(route, data=form, headers=headers)
        await response.read()
        return response


@asynccontextmanager
async def served(backend, /, *, settings=None, grpc_port=None, passed=(), **sections):
    """`settings` has fields of the core's Settings, and `sections` are those of the policy."""
    defaults = {"pinned_order": OrderName.SJF, "in_flight": 4}
    policy = Policy.model_validate({"version": "1", **sections})
    defaults["tenant_weights"] = policy.access.weights()
    dispatcher = Dispatcher(Settings(**defaults | (settings or {})), [backend])
    models = Models(policy, [dispatcher])
    log_requests(models.events)
    await dispatcher.start()
    services = Services(LivePolicy(policy), models)
    listening = Listening(grpc_port=grpc_port, passed=passed)
    runner = Runner(create_app(services, listening), services, shutdown_timeout=1)
    try:
        await runner.listen()
        port = listening.port
        url = f"http://127.0.0.1:{port}"
        async with (
            openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as sdk,
            aiohttp.ClientSession(url) as http,
        ):
            yield Served(backend, dispatcher, port, sdk, http, services, listening.grpc_port)
    finally:
        await runner.cleanup()
        await dispatcher.close()
        services.close()
