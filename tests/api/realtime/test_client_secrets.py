import time

import aiohttp
import openai
import pytest

from controller.policy import Policy
from tests.support.fake_backend import FakeBackend
from tests.support.frontend import collect_ended
from tests.support.realtime import calling, phrases
from tests.support.served import served
from tests.support.sounds import say, script, wav
from tests.support.tone_model import tone_model

PAGE = "https://app.example.com"
TENANTS = [{"name": "web", "keys": "web-key", "may": ["transcribe", "monitor"]}, {"keys": "other-key"}]


@pytest.fixture
async def app():
    async with served(FakeBackend(tone_model()), access={"tenants": TENANTS, "origins": PAGE}) as app:
        yield app


async def mint(app, key="web-key", **fields):
    return await app.sdk.with_options(api_key=key).realtime.client_secrets.create(**fields)


async def handshake(app, secret, origin=PAGE):
    """As a browser makes it."""
    protocols = ["realtime", f"openai-insecure-api-key.{secret}"]
    try:
        async with app.http.ws_connect("/v1/realtime", protocols=protocols, origin=origin) as socket:
            return (await socket.receive_json())["session"]["audio"]["input"]["format"]["type"]
    except aiohttp.WSServerHandshakeError as error:
        return error.status


async def test_a_secret_opens_a_session_as_its_maker_with_its_settings(app):
    collect_ended(app.dispatcher, ended := [])
    session = {"type": "transcription", "audio": {"input": {"transcription": {"language": "de"}}}}
    secret = await mint(app, session=session)
    assert secret.session.audio.input.transcription.language == "de"
    sdk = app.sdk.with_options(api_key=secret.value)
    async with calling(sdk) as caller:
        await caller.send(phrases(1))
        assert await caller.transcripts(1) == [script(3)]
    assert [(each.attributes.tenant, each.attributes.language) for each in ended] == [("web", "de")]


async def test_a_secret_serves_only_listed_pages(app):
    secret = await mint(
        app, session={"type": "transcription", "audio": {"input": {"format": {"type": "audio/pcmu"}}}}
    )
    assert await handshake(app, secret.value) == "audio/pcmu"
    assert await handshake(app, secret.value, "https://other.example.com") == 403


async def test_a_secret_opens_nothing_else_and_needs_a_key_to_be_made(app):
    secret = (await mint(app)).value
    for key in (secret, "wrong"):
        with pytest.raises(openai.AuthenticationError):
            await mint(app, key)
    assert (await app.post(wav(say(1)), headers={"x-api-key": secret})).status == 401
    assert (await app.http.get("/status", headers={"x-api-key": secret})).status == 401
    assert await handshake(app, secret[:-1]) == 401


async def test_a_secret_expires_and_then_makes_room(app, monkeypatch):
    monkeypatch.setattr("controller.api.realtime.client_secrets._MAX_SECRETS", 1)
    secret = await mint(app, expires_after={"anchor": "created_at", "seconds": 30})
    assert secret.expires_at <= time.time() + 30
    with pytest.raises(openai.RateLimitError, match="client secrets"):
        await mint(app)
    assert await mint(app, "other-key")
    monkeypatch.setattr(time, "time", lambda: secret.expires_at)
    assert await handshake(app, secret.value) == 401
    assert await handshake(app, (await mint(app)).value) == "audio/pcm"


async def test_a_secret_and_its_session_end_with_the_key_that_made_them(app):
    secret = (await mint(app)).value
    async with calling(app.sdk.with_options(api_key=secret)) as caller:
        app.services.policy.replace(Policy(version=1, access={"tenants": TENANTS[1:], "origins": PAGE}))
        assert await caller.until_closed() == (1008, "invalid_api_key")
    assert await handshake(app, secret) == 401


async def test_a_bad_request_for_a_secret_names_its_field(app):
    for body, status, param in [
        ("[", 400, None),
        ('{"expires_after": {"seconds": 9999}}', 400, "expires_after.seconds"),
        ('{"expires_after": 60}', 400, "expires_after.seconds"),
        ('{"session": {"type": "realtime"}}', 400, "session.type"),
        (" " * 20_000, 413, None),
    ]:
        reply = await app.http.post(
            "/v1/realtime/client_secrets", data=body, headers={"x-api-key": "web-key"}
        )
        assert (reply.status, (await reply.json())["error"]["param"]) == (status, param)
