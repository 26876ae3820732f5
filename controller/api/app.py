"""The list of protocols, and the application that serves them. Run it with `connections.Runner`."""

from aiohttp import web

from controller.api import exchange, guard
from controller.api.connections import LISTENING, Listening
from controller.api.kserve import rest as kserve_rest
from controller.api.kserve import server as kserve
from controller.api.openai import routes as openai
from controller.api.realtime import connection as realtime
from controller.service.services import Services

# Each is a folder here. Its `install` adds routes, or a server that starts and stops with the application.
PROTOCOLS = (openai.install, realtime.install, kserve.install, kserve_rest.install)


def create_app(services: Services, listening: Listening | None = None) -> web.Application:
    app = web.Application()
    app[LISTENING] = listening or Listening()
    exchange.install(app, services)  # first, so that it words and records the guard's refusals
    guard.install(app, services)
    for install in PROTOCOLS:
        install(app, services)
    return app
