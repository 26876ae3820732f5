"""The whole daemon with the models that a policy file lists, each on a fake backend."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

import aiohttp
import openai
import yaml

from controller.backends.server import KINDS
from controller.daemon import Daemon, running_daemon
from controller.policy import load_policy
from controller.service.live_policy import FileWatch, watch_policy
from controller.service.sources import Flags
from controller.worker import AsyncWorker
from tests.support.fake_backend import FakeBackend, until
from tests.support.jobs import JobClient
from tests.support.served import TRANSCRIPTIONS
from tests.support.sounds import say, wav
from tests.support.tone_model import tone_model

PORTS = {"large": 1, "small": 2, "third": 3, "spare": 4}
CLIP = wav(say(3))


def listed(name, at=None, **keys):
    """A model of the policy, whose replica is the fake of that name."""
    return {"name": name, "triton": [f"127.0.0.1:{PORTS[at or name]}"], **keys}


LARGE, SMALL = listed("large"), listed("small")
OVERFLOWING = listed("large", overflow={"to": "small"})


@dataclass
class Several:
    daemon: Daemon
    fakes: dict  # by name
    http: aiohttp.ClientSession
    sdk: openai.AsyncOpenAI
    file: Path
    watch: FileWatch

    @property
    def models(self):
        return self.daemon.services.models

    @property
    def port(self):
        return urlsplit(self.daemon.url).port

    @property
    def jobs(self):
        return JobClient(self.http)

    async def post(self, model="large", content=CLIP, headers=None, route=TRANSCRIPTIONS, **fields):
        """Returns the response with its body read."""
        form = aiohttp.FormData({"model": model, **fields})
        form.add_field("file", content, filename="clip.wav")
        response = await self.http.post(route, data=form, headers=headers)
        await response.read()
        return response

    async def served_by(self, *arguments, **fields):
        """The model that answered, or else the status."""
        response = await self.post(*arguments, **fields)
        return response.headers["x-shortcue-model"] if response.status == 200 else response.status

    async def held(self, count, model="large", **fields):
        """Requests that a closed gate holds at their model."""
        self.fakes[model].gate.clear()
        dispatcher = self.models.serving[model]
        before = len(dispatcher.handles)
        sent = [asyncio.create_task(self.post(model, **fields)) for _ in range(count)]
        await until(lambda: sum(it.has_arrived for it in dispatcher.handles.values()) == before + count)
        return sent

    async def kill(self, name):
        """The calls that it has fail, as its connection does."""
        fake = self.fakes[name]
        fake.up, fake.respond = False, lambda _: fake.probe()
        fake.gate.set()
        await self.models.serving[name].fleet.endpoints[0].probe()

    async def reload(self, *models, **keys):
        _write(self.file, models, keys)
        self.watch.ask()
        await self.watch.poll()

    async def status(self, **query):
        return await (await self.http.get("/status", params=query)).json()


def _write(file, models, keys):
    usual = {"version": 1, "order": "deadline", "in_flight": 1, "audio": {"window": "4s"}}
    file.write_text(yaml.safe_dump(usual | {"models": list(models)} | keys), "utf-8")


@asynccontextmanager
async def several(folder, *models, able=None, down=(), **keys):
    """`able` has the capabilities of any that lack some. With its order pinned, no model needs a planner."""
    fakes = {name: FakeBackend(tone_model(), address=f"127.0.0.1:{port}") for name, port in PORTS.items()}
    for name, lacks in (able or {}).items():
        fakes[name].capabilities = replace(fakes[name].capabilities, **lacks)
    for name in down:
        fakes[name].up = False
    by_address = {fake.address: fake for fake in fakes.values()}
    _write(file := folder / "policy.yaml", models, keys)
    policy, sources = load_policy(str(file)), Flags().sources
    with (
        patch.dict(KINDS, triton=lambda address, *_, **__: by_address[address]),
        patch.object(AsyncWorker, "start"),
    ):
        async with (
            running_daemon(policy, sources(policy), "127.0.0.1", 0, folder, sources=sources) as daemon,
            aiohttp.ClientSession(daemon.url) as http,
            openai.AsyncOpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0) as sdk,
        ):
            yield Several(daemon, fakes, http, sdk, file, watch_policy(daemon.services.policy, file))
