"""Callbacks to a receiver on loopback, judged by Standard Webhooks' own verifier."""

from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from pydantic import ValidationError
from standardwebhooks import Webhook, WebhookVerificationError

from controller.policy.callbacks import may_call
from tests.support.fake_backend import until
from tests.support.jobs import job_daemon
from tests.support.sounds import say, wav
from tests.support.whole_daemon import policy_of

CLIP = wav(say(4))
SECRET = "/v1/audio/callback_secret"


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr("controller.jobs.callbacks.RETRY_DELAYS_S", (0.01, 0.01))


@asynccontextmanager
async def receiver(*statuses):
    """It answers with these, and then with the last. Yields its prefix and what it was sent."""
    calls = []

    async def receive(request):
        calls.append((request.path, await request.read(), dict(request.headers)))
        return web.Response(
            status=statuses[min(len(calls), len(statuses)) - 1], headers={"Location": "/moved"}
        )

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", receive)
    async with Server(app) as server:
        yield f"http://127.0.0.1:{server.port}/hooks/", calls


def is_settled(job):
    return job["callback"]["status"] != "pending" if job["callback"] else False


async def test_it_is_signed_for_its_tenant_and_retried_across_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr("controller.jobs.callbacks.RETRY_DELAYS_S", (0.3, 0.3))
    access = {"tenants": [{"name": "a", "keys": "key-a"}, {"name": "b", "keys": "key-b"}]}
    async with receiver(500, 204) as (prefix, calls):
        keys = {"access": access, "jobs": {"callbacks": [prefix]}}
        async with job_daemon(tmp_path, **keys) as client:
            ours, theirs = [
                (await client.of(key).call("GET", SECRET))[1]["secret"] for key in ("key-a", "key-b")
            ]
            job_id = await client.of("key-a").submit(CLIP, callback_url=f"{prefix}7")
            await until(lambda: client.daemon.jobs.callbacks.attempts)
        async with job_daemon(tmp_path, **keys) as client:
            job = await client.of("key-a").until(job_id, is_settled)
            assert (await client.of("key-a").call("DELETE", SECRET))[1]["secret"] not in (ours, theirs)
    assert job.pop("callback") == {"status": "delivered", "attempts": 2}
    first, second = (Webhook(ours).verify(body, headers) for _, body, headers in calls)
    assert (first, first["type"], first["data"]) == (second, "audio.job.completed", job)
    assert len({headers["webhook-id"] for *_, headers in calls}) == 1
    with pytest.raises(WebhookVerificationError):
        Webhook(theirs).verify(*calls[0][1:])


@pytest.mark.parametrize(("status", "attempts"), [(307, 3), (410, 1)])
async def test_a_redirect_is_not_followed_and_a_failure_is_given_up(tmp_path, caplog, status, attempts):
    async with (
        receiver(status) as (prefix, calls),
        job_daemon(tmp_path, jobs={"callbacks": prefix}) as client,
    ):
        job = await client.until(await client.submit(b"", callback_url=f"{prefix}7?token=hush"), is_settled)
    assert job["callback"] == {"status": "failed", "attempts": attempts}
    assert [path for path, *_ in calls] == ["/hooks/7"] * attempts
    assert b'"audio.job.failed"' in calls[0][1] and "hush" not in caplog.text


async def test_a_prefix_that_was_withdrawn_is_not_called(tmp_path):
    async with receiver(200) as (prefix, calls), job_daemon(tmp_path, jobs={"callbacks": prefix}) as client:
        client.backend.gate.clear()
        job_id = await client.submit(CLIP, callback_url=prefix)
        client.daemon.services.policy.replace(policy_of(order="deadline"))
        client.backend.gate.set()
        assert ((await client.until(job_id, is_settled))["callback"]["status"], calls) == ("failed", [])


def test_only_urls_that_are_surely_under_a_prefix_may_be_called():
    def allowed(urls):
        return [url for url in urls if may_call(url, ["https://app.test/hooks", "http://other.test"])]

    inside = ["https://app.test/hooks", "HTTPS://App.test:443/hooks/a%20b?x=../1", "http://other.test?x"]
    tails = [
        "x",
        "/../x",
        "/%2e%2E/x",
        "/..;/x",
        "/%252e%252e/x",
        "/\\..\\x",
        "/a\r\nb",
        "/é",
        "/#",
        "/" * 2000,
    ]
    hosts = [
        "other.test.evil.test",
        "other.test@evil.test",
        "me@other.test",
        "other.test:81",
        "other.test:99999",
    ]
    outside = [f"https://app.test/hooks{tail}" for tail in tails] + [f"http://{host}/" for host in hosts]
    assert allowed([*inside, *outside, "http://app.test/hooks/", "ftp://other.test/", ""]) == inside


@pytest.mark.parametrize("prefix", ["app.test/hooks", "https://", "https://*.test/", "https://a.test/*"])
def test_a_prefix_that_could_match_nothing_is_a_mistake(prefix):
    with pytest.raises(ValidationError, match="must be the start of a URL"):
        policy_of(jobs={"callbacks": [prefix]})
