"""The page in headless Chromium, against the whole daemon with its real planner."""

import math
import shutil
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from playwright.async_api import async_playwright, expect

from controller.core.cost.latency import ServiceRate
from controller.core.fill import Fill
from controller.core.offered import Offered
from controller.core.replicas import Replica
from controller.telemetry.shadow import Shadow
from tests.support.observed import KEY, observed, shadow_report
from tests.support.several import OVERFLOWING, SMALL, several
from tests.support.whole_daemon import upload

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
expect.set_options(timeout=120_000)

OBJECTIVE = "<img src=x onerror=alert(1)> &amp; </h3>"
TENANT = "<script>alert(2)</script>" + "w" * 150
POLICY = {
    "objectives": [
        {"name": OBJECTIVE, "within": "20s", "match": {"max_audio": "5s"}},
        {"name": "instant", "within": "1ms", "match": {"min_audio": "20s"}},
    ],
    "access": {"tenants": [{"name": TENANT, "keys": [KEY]}]},
    # With nothing learned from the fake backend's instant replies, a burst predicts a long backlog.
    "learning": False,
    "candidates": ["fcfs", "sjf"],
    "starting_kappa": {"en": 9},
}


@pytest.fixture
async def page():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=CHROMIUM)
        page = await browser.new_page()
        mishaps = []
        page.on("pageerror", lambda error: mishaps.append(error))
        page.on("dialog", lambda dialog: mishaps.append(dialog.message))
        page.on("console", lambda line: "Content Security Policy" in line.text and mishaps.append(line.text))
        yield page
        await browser.close()
    assert mishaps == []


@asynccontextmanager
async def behind_a_prefix(url):
    """A proxy that serves the daemon at /speech, and nothing anywhere else."""

    async def forward(request):
        headers = {name: request.headers[name] for name in ["Authorization"] if name in request.headers}
        path = request.path_qs.removeprefix("/speech") or "/"
        try:
            async with http.get(path, headers=headers) as reply:
                return web.Response(body=await reply.read(), status=reply.status, headers=reply.headers)
        except aiohttp.ClientError:
            return web.Response(status=502)

    app = web.Application()
    app.router.add_get("/speech{rest:.*}", forward)
    async with aiohttp.ClientSession(url) as http, Server(app) as server:
        yield f"127.0.0.1:{server.port}/speech"


async def test_it_follows_a_drifting_load_behind_a_prefix_and_a_key(page, tmp_path):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    async with observed(tmp_path, **POLICY) as seen, behind_a_prefix(seen.daemon.url) as address:
        await page.goto(f"http://operator:{KEY}@{address}")
        headline = page.locator("#headline")
        await expect(headline).to_have_text("Idle")
        for _ in range(20):
            await seen.upload(1)
        await expect(headline).to_have_text("The objectives hold")

        async with seen.holding(*[29] * 12, *[2] * 4):
            await expect(headline).to_have_text("1 of 2 objectives does not hold")
            await expect(page.locator("#queue")).to_contain_text("15 waiting")
            await expect(page.locator("#objectives")).to_contain_text("12 late and not yet done")
            await expect(page.locator(".result").last).to_have_text("0% on time ✕ needs 95%")
            await expect(page.locator("#timeline .switch").first).to_be_visible()
            await expect(page.locator("#order")).to_contain_text("s ago, as ")
            await page.reload()  # one who comes late sees it all too
            await check_the_first_switch(page, (await seen.status(history=0))["history"])
        await expect(page.locator("#order .reason")).to_contain_text("Nothing waits")
        await check_an_explanation(page)
        await check_that_names_stay_text(page)

        await seen.lose_the_backend()
        await expect(headline).to_have_text("No backend is up")
        await expect(page.locator("#notices")).to_contain_text("the fake backend is down")
    assert [url for url in fetched if address.removesuffix("speech") not in url] == []


async def check_the_first_switch(page, history):
    switch = history["switches"][0]
    assert len(history["regimes"]) > 1
    await expect(page.locator("#timeline .regime").nth(1)).to_be_attached()
    await page.locator("#timeline .switch").first.dispatch_event("click")
    details = page.locator("#switches details").last
    await expect(details.locator("summary")).to_be_focused()
    await expect(details).to_contain_text(switch["reason"])
    for order, score in switch["scores"].items():
        row = details.get_by_role("row").filter(has_text=order)
        shown = await row.get_by_role("cell").all_inner_texts()
        shares = [float(each.removesuffix("%")) / 100 for each in shown[:-1]]
        assert shares and shares == pytest.approx(list(score["on_time"].values()), abs=0.001)
    await expect(details.get_by_role("columnheader").nth(-2)).to_contain_text(", on time")

    await page.keyboard.press("Enter")
    await expect(details.get_by_role("table")).to_be_hidden()
    await page.locator("#timeline").press("ArrowLeft")
    await expect(page.locator("#readout")).to_contain_text("waiting")


async def check_an_explanation(page):
    await page.locator("#misses button").first.click()
    explanation = page.locator("#explanation")
    await expect(explanation).to_contain_text("It missed instant, which allows 1 ms, by")
    await expect(explanation.get_by_role("region", name="Ahead of it")).to_contain_text(TENANT)
    assert await explanation.locator("script").count() == 0
    await page.locator("#request").fill("a&b <i>")
    await page.keyboard.press("Enter")
    await expect(explanation).to_contain_text("does not remember a request 'a&b <i>'")


async def check_that_names_stay_text(page):
    await expect(page.locator("#objectives h3").first).to_have_text(OBJECTIVE)
    await expect(page.locator("#tenants tbody th")).to_have_text(TENANT)
    assert await page.locator("main img, main script").count() == 0
    await page.set_viewport_size({"width": 320, "height": 640})
    await expect(page.locator("html")).to_have_js_property("scrollWidth", 320)


async def test_it_says_when_the_daemon_is_gone_and_recovers_with_the_next(page, tmp_path, monkeypatch):
    async with observed(tmp_path) as seen:
        response = await page.goto(seen.daemon.url)
        assert response.headers["content-security-policy"].startswith("default-src 'none'")
        await expect(page.locator("#headline")).to_have_text("Idle")
    await expect(page.locator("#headline")).to_have_text("The daemon is not answering")
    await expect(page.locator("#detail")).to_contain_text("What is below is from")

    monkeypatch.setattr(Shadow, "as_json", lambda _: shadow_report(OBJECTIVE))
    async with observed(tmp_path, port=int(seen.daemon.url.rpartition(":")[2]), mode="observe") as seen:
        await expect(page.locator("#headline")).to_have_text("Idle")
        await expect(page.locator("#engines")).to_contain_text("(a guess so far)")
        monkeypatch.setattr(Replica, "capacity_range_per_s", (8.0, math.inf))
        await expect(page.locator("#engines")).to_contain_text("(at least 8.0)")
        monkeypatch.setattr(Replica, "capacity_range_per_s", (8.0, 12.5))
        seen.daemon.dispatcher.scheduler.fill = Fill.LOW
        await expect(page.locator("#engines")).to_contain_text("(8.0 to 12.5)")
        await expect(page.locator("#order dd")).to_contain_text("low")
        rows = page.locator("#shadow tbody tr")
        await expect(rows.nth(1).get_by_role("cell")).to_have_text(["6.0 s", "1.5 s"])
        await expect(rows.nth(3).locator("*")).to_have_text(
            [f"{OBJECTIVE}, on time", "80% ✕ does not hold", "99% ✓ holds"]
        )


async def test_it_takes_another_key_and_tells_of_refusals_bursts_and_traffic_that_nothing_covers(
    page, tmp_path, clock
):
    tenants = [
        {"name": "app", "keys": ["the-key-of-the-app-01"]},
        {"name": "ops", "keys": [KEY], "may": ["monitor", "transcribe"]},
    ]
    objectives = [{"name": "commands", "within": "1s", "match": {"class": "comand"}}]
    headline = page.locator("#headline")

    async def use(key):
        await page.get_by_label("A key that may monitor").fill(key)
        await page.keyboard.press("Enter")

    async with observed(tmp_path, access={"tenants": tenants}, objectives=objectives, order="fcfs") as seen:
        async with seen.http.get("/", headers={"Authorization": "", "Accept": "text/html"}) as keyless:
            assert (keyless.status, keyless.content_type) == (401, "text/html")
            assert keyless.headers["WWW-Authenticate"].startswith("Basic ")
        await page.goto(seen.daemon.url.replace("//", "//me:the-key-of-the-app-01@"))
        await expect(headline).to_have_text("This key may not monitor")
        await use("wrong")
        await expect(headline).to_have_text("The key is missing, or was refused")
        for _ in range(3):
            assert await upload(seen.http, 1, {"Authorization": "Bearer wrong"}) == 401
        assert (await seen.http.post("/audio/transcriptions")).status == 404
        await use(KEY)
        await expect(headline).to_have_text("Requests are being refused")
        await expect(page.locator("#unlock")).to_be_hidden()
        await expect(page.locator("#errors tbody tr")).to_have_text(
            ["invalid_api_keyinvalid3", "unknown_urlinvalid1"]
        )
        await expect(page.locator("#queue dd").last).to_have_text("4")

        clock.advance(61)
        async with seen.holding(1, 1, 1):
            await expect(headline).to_have_text("No objective covers this traffic")
            await expect(page.locator("#refused")).to_be_hidden()

        pool, demand = seen.daemon.dispatcher.scheduler.pool, seen.daemon.dispatcher.scheduler.demand
        pool.service_rate, demand.offered = ServiceRate(0.01, 0.0, 0.01, 0.0), Offered()
        for tick in range(400):
            demand.offered.add(1, 1, 100 + tick / 200)
        two_seconds_in = demand.present_load(102)
        demand.present_load = lambda _: two_seconds_in
        await expect(page.locator("#engines .figure")).to_have_text("200% load")


async def test_it_shows_each_model_and_the_share_that_overflowed(page, tmp_path):
    async with several(tmp_path, OVERFLOWING, SMALL) as both:
        await both.post()
        await both.kill("large")
        await both.post()
        await page.goto(both.daemon.url)
        await expect(page.locator("#headline")).to_have_text("No backend is up for large")
        await expect(page.locator("#models tbody tr").first).to_contain_text("50% to small")
        await expect(page.locator("#replicas")).to_contain_text("127.0.0.1:1✕ down")
        await page.get_by_role("button", name="small").click()
        await expect(page.locator("#replicas")).to_contain_text("127.0.0.1:2✓ up")
        await expect(page.get_by_role("button", name="small")).to_have_attribute("aria-pressed", "true")
        await both.reload(OVERFLOWING | {"overflow": None})
        await expect(page.locator("#several")).to_be_hidden()
        await expect(page.locator("#identity")).to_contain_text("large")
