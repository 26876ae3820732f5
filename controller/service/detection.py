"""Keeps language detection to the languages that a client named, with any backend.

No engine's API takes such a list. So the model detects freely, which is nearly always right and costs nothing
more. If it names another language, the window is sent in each of the client's, and the likeliest text stays.
"""

import asyncio
import math
from dataclasses import replace

from controller.backends.backend import WindowQuery, WindowReply
from controller.service.checker import Submit


def detecting_among(languages: tuple[str, ...], submit: Submit) -> Submit:
    async def settle(query: WindowQuery, detected: asyncio.Future[WindowReply]) -> WindowReply:
        reply = await detected
        if reply.language is None or reply.language in languages:
            return reply
        if not reply.text.strip():
            return replace(reply, language=None)
        sent = {language: submit(replace(query, language=language), again=True) for language in languages}
        replies = [replace(await each, language=language) for language, each in sent.items()]
        return max(replies, key=_likelihood)

    def submit_among(query: WindowQuery, *, again: bool = False) -> asyncio.Future[WindowReply]:
        if query.language is not None:
            return submit(query, again=again)
        query = replace(query, want_language=True)
        settled = asyncio.create_task(settle(query, submit(query, again=again)))
        # A request that fails awaits only one of its windows, and asyncio would log the others.
        settled.add_done_callback(lambda task: task.cancelled() or task.exception())
        return settled

    return submit_among


def _likelihood(reply: WindowReply) -> tuple[bool, float]:
    """Any words beat none. With no scores, the language that was named first wins."""
    return bool(reply.text.strip()), -math.inf if reply.avg_logprob is None else reply.avg_logprob
