"""Pages of other sites, by their headers and in real Chromium."""

import shutil
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from playwright.async_api import async_playwright

from controller.policy import Policy
from tests.support.fake_backend import FakeBackend
from tests.support.frontend import collect_ended
from tests.support.served import served
from tests.support.sounds import say, wav
from tests.support.whole_daemon import policy_of, whole_daemon

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
CLIP = wav(say(2))
KEYED = {"tenants": [{"keys": "the-key"}]}

POST = """async ([url, clip, options]) => {
    const body = new FormData();
    body.append("model", "whisper-1");
    body.append("file", new Blob([new Uint8Array(clip)]), "clip.wav");
    try {
        const reply = await fetch(`${url}/v1/audio/transcriptions`, {method: "POST", body, ...options});
        return [reply.status, reply.headers.has("x-request-id")];
    } catch {
        return "blocked";
    }
}"""
OPEN_SOCKET = """([url, protocols]) => new Promise((resolve) => {
    const socket = new WebSocket(`${url.replace("http", "ws")}/v1/realtime`, protocols);
    socket.onmessage = () => resolve("open");
    socket.onerror = () => resolve("blocked");
})"""


async def code_for(app, headers):
    reply = await app.post(CLIP, {"model": "whisper-1"}, headers=headers)
    return reply.status if reply.ok else (reply.status, (await reply.json())["error"]["code"])


async def test_with_no_keys_only_names_that_no_stranger_can_own_are_served():
    async with served(FakeBackend(), access={"hosts": "Speech.Example.com:443"}) as app:
        for host in (
            *("localhost:8080", "127.0.0.1", "[::1]:8080", "10.1.2.3:80", "shortcue:8080"),
            *(
                "shortcue.speech.svc.cluster.local.",
                "host.docker.internal:8080",
                "nas.local",
                "nas.home.arpa",
                "speech.example.com",
            ),
        ):
            assert await code_for(app, {"Host": host}) == 200, host
        for host in ("example.com", "localhost.example.com", "127.0.0.1.example.com:8080", "example.com."):
            assert await code_for(app, {"Host": host}) == (403, "host_not_allowed"), host


async def test_with_no_keys_only_its_own_origin_and_those_listed_are_served():
    async with served(FakeBackend(), access={"origins": "HTTPS://App.Example.com:443/"}) as app:
        for origin in ("https://app.example.com", f"http://127.0.0.1:{app.port}"):
            assert await code_for(app, {"Origin": origin}) == 200
        for origin in ("null", "http://127.0.0.1:1", "http://app.example.com", "https://app.example.com.x"):
            assert await code_for(app, {"Origin": origin}) == (403, "origin_not_allowed")
        behind_a_proxy = {"Origin": "https://speech.example.com", "Sec-Fetch-Site": "same-origin"}
        assert await code_for(app, behind_a_proxy) == 200


async def test_a_key_is_good_under_any_name():
    async with served(FakeBackend(), access=KEYED) as app:
        assert await code_for(app, {"Host": "example.com", "x-api-key": "the-key"}) == 200


async def test_probes_answer_to_any_name_but_keep_the_cause_to_themselves(tmp_path):
    async with whole_daemon([FakeBackend()], tmp_path) as (daemon, http):
        foreign = {"Host": "balancer.example.com"}
        paths = ("/healthz", "/readyz", "/metrics", "/status", "/")
        assert [(await http.get(path, headers=foreign)).status for path in paths] == [200, 200, 403, 403, 403]
        await daemon.services.models.drain(0)
        assert "/status has the cause" in await (await http.get("/readyz", headers=foreign)).text()


@pytest.mark.parametrize(
    "access",
    [{"origins": each} for each in ("app.example.com", "https://a.example/app", "https://*.example", "null")]
    + [{"hosts": each} for each in ("https://a.example", "*.example")],
)
def test_what_could_never_match_is_a_mistake(access):
    with pytest.raises(ValueError, match="such as"):
        Policy(version=1, access=access)


@asynccontextmanager
async def page_of_another_site():
    async def blank(_):
        return web.Response(text="<title>another site</title>", content_type="text/html")

    site = web.Application()
    site.router.add_get("/", blank)
    async with Server(site) as server, async_playwright() as playwright:
        rebinding = "--host-resolver-rules=MAP rebound.example 127.0.0.1"
        browser = await playwright.chromium.launch(
            executable_path=CHROMIUM, args=[rebinding, "--no-proxy-server"]
        )
        page, origin = await browser.new_page(), f"http://127.0.0.1:{server.port}"
        await page.goto(origin)
        yield page, origin
        await browser.close()


@pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
async def test_in_a_browser(tmp_path):
    async with (
        whole_daemon([FakeBackend()], tmp_path) as (daemon, _),
        page_of_another_site() as (page, origin),
    ):
        records, url, clip = [], daemon.url, list(CLIP)
        collect_ended(daemon.dispatcher, records)
        await page.evaluate(POST, [url, clip, {"mode": "no-cors"}])
        assert await page.evaluate(OPEN_SOCKET, [url, []]) == "blocked"
        assert [record.code for record in records] == ["origin_not_allowed"] * 2

        with_key = {"headers": {"Authorization": "Bearer the-key", "X-Stainless-Lang": "js"}}
        daemon.services.policy.replace(policy_of(access=KEYED))
        assert await page.evaluate(POST, [url, clip, with_key]) == "blocked"
        protocols = ["realtime", "openai-insecure-api-key.the-key"]
        assert await page.evaluate(OPEN_SOCKET, [url, protocols]) == "open"

        daemon.services.policy.replace(policy_of(access=KEYED | {"origins": origin}))
        assert await page.evaluate(POST, [url, clip, with_key]) == [200, True]
        assert await page.evaluate(POST, [url, clip, {}]) == [401, True]

        daemon.services.policy.replace(policy_of(access={"origins": origin}))
        assert await page.evaluate(POST, [url, clip, {}]) == [200, True]
        assert await page.evaluate(OPEN_SOCKET, [url, []]) == "open"

        rebound = url.replace("127.0.0.1", "rebound.example")
        assert (await page.goto(f"{rebound}/status")).status == 403
        assert await page.evaluate(POST, [rebound, clip, {}]) == [403, True]
        assert await page.evaluate(OPEN_SOCKET, [rebound, []]) == "blocked"
