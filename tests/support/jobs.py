"""The whole daemon in this process, with a client for its jobs."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass
from unittest.mock import patch

import aiohttp

from controller.daemon import Daemon, running_daemon
from controller.worker import AsyncWorker
from tests.support.fake_backend import FakeBackend
from tests.support.tone_model import tone_model
from tests.support.whole_daemon import policy_of

JOBS = "/v1/audio/jobs"
# Windows of 4 s make a recording of several windows cheap.
POLICY = {"order": "deadline", "audio": {"window": "4s"}}


@dataclass
class JobClient:
    http: aiohttp.ClientSession
    key: str = "unused"
    daemon: Daemon | None = None
    backend: FakeBackend | None = None

    def of(self, key):
        return JobClient(self.http, key, self.daemon, self.backend)

    async def call(self, method, path, headers=None, **options):
        """Returns the status, and the body as JSON or text."""
        headers = {"Authorization": f"Bearer {self.key}"} | (headers or {})
        async with self.http.request(method, path, headers=headers, **options) as reply:
            return reply.status, await (reply.json() if "json" in reply.content_type else reply.text())

    async def post(self, content, headers=None, *, route=JOBS, **fields):
        form = aiohttp.FormData(fields)
        form.add_field("file", content, filename="audio")
        return await self.call("POST", route, headers, data=form)

    async def submit(self, content, headers=None, **fields):
        status, job = await self.post(content, headers, **fields)
        assert status == 202, job
        return job["id"]

    async def get(self, path="", **query):
        status, body = await self.call("GET", f"{JOBS}/{path}".rstrip("/"), params=query)
        assert status == 200, body
        return body

    async def until(self, job_id, condition=lambda job: job["ended_at"], timeout_s=60):
        async with asyncio.timeout(timeout_s):
            while not condition(job := await self.get(job_id)):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        return job

    async def text(self, job_id):
        await self.until(job_id)
        return (await self.get(f"{job_id}/result", response_format="json"))["text"]


@asynccontextmanager
async def job_daemon(state_folder, backend=None, *, port=0, takes_jobs=True, **keys):
    """With its order pinned, it needs no planner, whose process would be most of a test's time."""
    backend, policy = backend or FakeBackend(tone_model()), policy_of(**POLICY | keys)
    with patch.object(AsyncWorker, "start"):
        async with (
            running_daemon(
                policy, [backend], "127.0.0.1", port, state_folder, takes_jobs=takes_jobs
            ) as daemon,
            aiohttp.ClientSession(daemon.url) as http,
        ):
            yield JobClient(http, daemon=daemon, backend=backend)


def stored_bytes(state_folder):
    return b"".join(path.read_bytes() for path in (state_folder / "jobs").rglob("*") if path.is_file())


def audio_files(state_folder):
    return [path.name for path in (state_folder / "jobs").glob("*/*")]
