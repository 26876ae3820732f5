"""Keeps language detection to the languages that a client named, with any backend.

No engine's API takes such a list. So the model detects freely, which is nearly always right and costs nothing
more. If it names another language, the window is sent in each of the client's, and the likeliest text stays.
Whisper translates speech that is not in the language that it is told, so with no scores the request fails.
"""

import asyncio
from dataclasses import replace

from controller.audio import silero
from controller.backends.backend import WindowQuery, WindowReply
from controller.core.request import Outcome
from controller.service.checker import UNTRANSCRIBED, Submit
from controller.service.errors import RequestError


def detecting_among(languages: tuple[str, ...], submit: Submit) -> Submit:
    async def settle(query: WindowQuery, detected: asyncio.Future[WindowReply]) -> WindowReply:
        reply = await detected
        if reply.language is None or reply.language in languages:
            return reply
        if not reply.text.strip():
            return replace(reply, language=None)
        like = replace(query, want_score=True, full_pass=True)
        sent = {it: submit(replace(like, language=it), again=True) for it in languages}
        replies = [replace(await each, language=language) for language, each in sent.items()]
        worded = [each for each in replies if each.text.strip()] or replies
        if all(each.avg_logprob is not None for each in worded):
            return max(worded, key=lambda each: each.avg_logprob or 0.0)
        if len({_letters_of(each) for each in worded}) > 1 and await silero.has_speech(query.samples):
            message = (
                f"The model takes this speech for {reply.language}, and gives no scores by which to choose "
                f"among {', '.join(languages)}. Name one language, or none."
            )
            raise RequestError(Outcome.FAILED, message, code=UNTRANSCRIBED)
        return worded[0]

    def submit_among(query: WindowQuery, *, again: bool = False) -> asyncio.Future[WindowReply]:
        if query.language is not None:
            return submit(query, again=again)
        query = replace(query, want_language=True)
        settled = asyncio.create_task(settle(query, submit(query, again=again)))
        # A request that fails awaits only one of its windows, and asyncio would log the others.
        settled.add_done_callback(lambda task: task.cancelled() or task.exception())
        return settled

    return submit_among


def _letters_of(reply: WindowReply) -> str:
    return "".join(filter(str.isalnum, reply.text.casefold()))
