"""A drain, as a client in the middle of something sees it."""

import asyncio
import io

import aiohttp

from controller.daemon import running_daemon
from controller.policy import load_policy
from tests.support.daemon_process import SAMPLE
from tests.support.fake_backend import FakeBackend, until
from tests.support.intake import usage


def daemon_in(folder):
    return running_daemon(load_policy("fcfs"), [FakeBackend()], "127.0.0.1", 0, folder)


async def begin_upload(daemon, may_finish):
    """Returns once the daemon has had half of it. The task gives the reply's status, headers and body."""

    async def audio():
        yield SAMPLE.read_bytes()[:50_000]
        await may_finish.wait()
        yield SAMPLE.read_bytes()[50_000:]

    async def send():
        form = aiohttp.FormData()
        form.add_field("file", audio(), filename="hello.wav")
        url = f"{daemon.url}/v1/audio/transcriptions"
        async with aiohttp.ClientSession() as http, http.post(url, data=form) as response:
            return response.status, response.headers, await response.json()

    task = asyncio.create_task(send())
    await until(lambda: usage(daemon.services.intake)["uploads"])
    return task


async def test_an_upload_in_progress_is_served_while_newcomers_are_sent_away(tmp_path):
    may_finish = asyncio.Event()
    async with daemon_in(tmp_path) as daemon, aiohttp.ClientSession(daemon.url) as kept_alive:
        upload = await begin_upload(daemon, may_finish)
        async with kept_alive.get("/readyz") as response:
            assert (response.status, response.headers.get("Connection")) == (200, None)
        drain = asyncio.create_task(daemon.services.models.drain(60))
        form = aiohttp.FormData({"file": io.BytesIO(SAMPLE.read_bytes())})
        for call in (kept_alive.get("/readyz"), kept_alive.post("/v1/audio/transcriptions", data=form)):
            async with call as response:
                assert (response.status, response.headers["Connection"]) == (503, "close")
        assert not drain.done()
        may_finish.set()
        status, _, body = await upload
        assert (status, body["text"].endswith("seconds.")) == (200, True)
        await asyncio.wait_for(drain, 30)


async def test_an_upload_that_outlasts_the_drain_gets_a_503(tmp_path):
    async with daemon_in(tmp_path) as daemon:
        upload = await begin_upload(daemon, asyncio.Event())
        await daemon.services.models.drain(0.01)
    status, headers, body = await upload
    assert (status, body["error"]["message"], "Retry-After" in headers) == (
        503,
        "The server is stopping.",
        True,
    )
