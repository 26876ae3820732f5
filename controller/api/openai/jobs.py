"""The routes of stored jobs. A job takes the form of an upload, and its result has the formats of one."""

import re
import time
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from aiohttp import web
from multidict import MultiDict

from controller.api.exchange import describe, record_of
from controller.api.openai.routes import reply_with
from controller.api.openai.upload import Fields, choice_of, parse_form, read_upload, text_of
from controller.api.options import choose_model
from controller.core.request import Attributes, Task
from controller.jobs.job import ID, Job, JobStatus, Spec
from controller.jobs.service import Jobs
from controller.policy.access import Right
from controller.policy.callbacks import may_call
from controller.policy.schema import MOST_DUE_S, JobsPolicy
from controller.policy.values import parse_duration_s
from controller.service.errors import InvalidRequestError
from controller.service.options import Timing
from controller.service.services import Services

ROUTE = "/v1/audio/jobs"
_KEY = re.compile(r"[ -~]{1,255}")
_USUAL_LIMIT, _MOST_LISTED = 20, 100
_PRIVATE = {"Cache-Control": "no-store"}


def error_json(error: Exception) -> dict[str, Any]:
    """A job's `error`: what an upload's reply would hold."""
    return describe(error).details()


class JobRoutes:
    def __init__(self, services: Services, jobs: Jobs) -> None:
        self._services = services
        self._jobs = jobs

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(ROUTE, self._submit),
            web.get(ROUTE, self._list),
            web.get(ROUTE + "/{id}", self._show),
            web.delete(ROUTE + "/{id}", self._delete),
            web.get(ROUTE + "/{id}/result", self._result),
            web.get("/v1/audio/callback_secret", self._secret),
            web.delete("/v1/audio/callback_secret", self._secret),
        ]

    async def _submit(self, request: web.Request) -> web.Response:
        services, record = self._services, record_of(request)
        key, tenant = _checked_key(request.headers.get("Idempotency-Key")), self._tenant(request)
        policy = services.policy.current
        expected_bytes = min(request.content_length or 0, policy.audio.max_upload)
        async with self._jobs.receiving(record, key, expected_bytes) as upload:
            with services.intake.uploading(tenant):
                fields = await read_upload(request, upload.recording, upload.lease, policy)
                model = choose_model(services, text_of(fields, "model"), record)
                task = Task(choice_of(fields, "task", *Task))
                form = parse_form(fields, replace(record.attributes, task=task), services.transcriber.rules)
                if form.stream:
                    message = "A job cannot be streamed; ask for its result once it has completed."
                    raise InvalidRequestError(message, param="stream", code="unsupported_value")
                now = time.time()
                job = Job(
                    id=upload.id,
                    tenant=tenant,
                    task=task,
                    model=model,
                    created_at=now,
                    due_at=_due_at(fields, policy.jobs, now),
                    response_format=form.response_format,
                    wants_words=form.options.timing is Timing.WORDS,
                    wants_logprobs=form.options.logprobs,
                    names_language=form.options.names_language,
                    split_channels=form.options.split_channels,
                    idempotency_key=key,
                    callback_url=_callback_url(fields, policy.jobs),
                )
                # Always with times, so that the one transcript serves every format.
                options = replace(form.options, timing=max(form.options.timing, Timing.SEGMENTS))
                job = await self._jobs.submit(upload, job, Spec(options, form.rules))
        headers = {"Location": f"{ROUTE}/{job.id}"}
        return web.json_response(self._jobs.as_json(job), status=202, headers=headers)

    async def _list(self, request: web.Request) -> web.Response:
        query = MultiDict(request.query)
        ids, after, limit = query.getall("id", []), text_of(query, "after"), text_of(query, "limit")
        if limit and not (re.fullmatch(r"[0-9]{1,3}", limit) and 1 <= int(limit) <= _MOST_LISTED):
            raise InvalidRequestError(f"limit must be from 1 to {_MOST_LISTED}.", param="limit")
        if after and not ID.fullmatch(after):
            raise InvalidRequestError("after must be a job's id, such as a page's last_id.", param="after")
        if len(ids) > _MOST_LISTED or not all(map(ID.fullmatch, ids)):
            raise InvalidRequestError(f"id must be a job's id, at most {_MOST_LISTED} times.", param="id")
        status = JobStatus(choice_of(query, "status", *JobStatus)) if text_of(query, "status") else None
        count = int(limit or len(ids) or _USUAL_LIMIT)
        key = _checked_key(query.get("idempotency_key"))
        found = await (await self._jobs.open()).find(
            self._tenant(request), ids=ids, key=key, status=status, before=after, limit=count + 1
        )
        page = [self._jobs.as_json(job) for job in found[:count]]
        first_id, last_id = (page[0]["id"], page[-1]["id"]) if page else (None, None)
        listing = {"object": "list", "data": page, "first_id": first_id, "last_id": last_id}
        return web.json_response(listing | {"has_more": len(found) > count}, headers=_PRIVATE)

    async def _show(self, request: web.Request) -> web.Response:
        return web.json_response(self._jobs.as_json(await self._find(request)), headers=_PRIVATE)

    async def _delete(self, request: web.Request) -> web.Response:
        job = await self._find(request)
        erased = await self._jobs.delete(job)
        job = job if erased else await self._find(request)
        return web.json_response(self._jobs.as_json(job) | {"deleted": erased})

    async def _result(self, request: web.Request) -> web.Response:
        job, query = await self._find(request), MultiDict(request.query)
        asked = MultiDict({"channels": "split" if job.split_channels else "mix"})
        asked.extend(each for each in query.items() if each[0].startswith(("timestamp_gran", "include")))
        asked["response_format"] = text_of(query, "response_format") or job.response_format
        if job.wants_words and asked["response_format"].lower() == "verbose_json":
            asked.add("timestamp_granularities", "word")
        form = parse_form(asked, Attributes(Task(job.task)), self._services.transcriber.rules)
        if job.status is not JobStatus.COMPLETED:
            cause = f" {job.error['message']}" if job.error else ""
            message = f"The job has no result: its status is {job.status}.{cause}"
            raise InvalidRequestError(message, code="job_not_completed", status=409)
        if (transcript := await self._jobs.store.transcript(job.id)) is None:
            raise _not_found()
        has_words = not transcript.segments or any(segment.words for segment in transcript.segments)
        if form.options.timing is Timing.WORDS and not has_words:
            message = "The model that transcribed this job gave no word timestamps."
            raise InvalidRequestError(message, param="timestamp_granularities", code="unsupported_value")
        logprobs = form.options.logprobs or job.wants_logprobs
        options = replace(form.options, logprobs=logprobs, names_language=job.names_language)
        response = await reply_with(transcript, replace(form, options=options))
        response.headers.update(_PRIVATE)
        return response

    async def _secret(self, request: web.Request) -> web.Response:
        store = await self._jobs.open()
        secret = await store.secret(self._tenant(request), renew=request.method == "DELETE")
        return web.json_response({"secret": secret}, headers=_PRIVATE)

    async def _find(self, request: web.Request) -> Job:
        store, job_id = await self._jobs.open(), request.match_info["id"]
        if ID.fullmatch(job_id) and (found := await store.find(self._tenant(request), ids=[job_id])):
            record_of(request).model = found[0].served_by or found[0].model or None
            return found[0]
        raise _not_found()

    def _tenant(self, request: web.Request) -> str:
        """A proxy's unlisted names all count as one tenant, and so could read each other's transcripts."""
        tenant, services = record_of(request).attributes.tenant, self._services
        header = services.policy.current.access.tenant_header
        is_unlisted = header and request.headers.get(header, "").strip() not in ("", tenant)
        if is_unlisted and Right.DELEGATE in services.authenticator.identify(request.headers).rights:
            message = (
                f"Jobs are kept by tenant, and access.tenants does not list the one that {header} names."
            )
            raise InvalidRequestError(message, code="permission_denied", status=403)
        return tenant


def _not_found() -> InvalidRequestError:
    message = "There is no such job. It may have been erased, or belong to another tenant or daemon."
    return InvalidRequestError(message, param="id", code="job_not_found", status=404)


def _checked_key(key: str | None) -> str | None:
    if key is not None and not _KEY.fullmatch(key):
        message = "Idempotency-Key must be 1 to 255 ASCII characters."
        raise InvalidRequestError(message, param="Idempotency-Key")
    return key


def _due_at(fields: Fields, policy: JobsPolicy, now: float) -> float:
    """A time that has passed is taken, since a client may have had to wait, and the work is still wanted."""
    if (text := text_of(fields, "due")) is None:
        return now + policy.default_due
    due_at = None
    with suppress(ValueError):
        due_at = now + parse_duration_s(text)
    with suppress(ValueError):
        if (moment := datetime.fromisoformat(text.upper())).tzinfo:
            due_at = moment.timestamp()
    if due_at is None:
        expected = "a duration such as 6h, or an ISO time with its zone such as 2030-01-31T06:00+01:00"
        raise InvalidRequestError(f"due must be {expected}, not {text[:40]!r}.", param="due")
    if abs(due_at - now) > MOST_DUE_S + 1:
        raise InvalidRequestError(f"due must be within a year from now, not {text[:40]!r}.", param="due")
    return due_at


def _callback_url(fields: Fields, policy: JobsPolicy) -> str | None:
    url = text_of(fields, "callback_url")
    if url and not may_call(url, policy.callbacks):
        message = "callback_url must be a plain URL under a prefix that the operator lists in jobs.callbacks."
        raise InvalidRequestError(message, param="callback_url", code="callback_not_allowed")
    return url
