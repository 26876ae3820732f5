"""`shortcue qualify`: whether short windows are safe with given weights."""

import signal
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from controller.cli.exits import ExitCode, checking, fail, failing_on


def qualify(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")],
    audio: Annotated[
        Path,
        typer.Option(
            metavar="FOLDER",
            exists=True,
            file_okay=False,
            help="Eight minutes or more of speech like yours, in every language that you serve.",
        ),
    ],
    language: Annotated[
        str | None,
        typer.Option(
            help="What your clients send as `language`. Half the clips still go without.",
            show_default="detected",
        ),
    ] = None,
    minutes: Annotated[float, typer.Option(min=8, max=600, help="The most audio to use.")] = 30,
) -> None:
    """Compare short windows with full ones on your audio, and record the verdict for --short-windows auto."""
    from rich.console import Console
    from rich.progress import track

    from controller.backends.backend import BackendError
    from controller.backends.embedded import EmbeddedTritonError, verdicts
    from controller.backends.embedded.weights import check_name
    from controller.bench import qualification
    from controller.languages import parse_language

    notes = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    with checking("MODEL", EmbeddedTritonError):
        check_name(model)
    with checking("--language", ValueError):
        language = parse_language(language) if language else None
    with failing_on(OSError):
        verdicts.own_verdicts().mkdir(parents=True, exist_ok=True)
    # Leaving by an exception stops the server first.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A failure to judge must not look like weights that failed.
    with failing_on(qualification.QualificationError, EmbeddedTritonError, BackendError):
        clips = qualification.read_clips(audio, 60 * minutes, notes.print)
        found = qualification.qualify(
            model, clips, language, lambda steps, title: iter(track(steps, title, console=notes))
        )
    for finding in found.findings:
        typer.echo(f"{'ok  ' if finding.holds else 'FAIL'} {finding.text}")
    verdict = verdicts.Verdict(
        verdicts.VERSION,
        found.capabilities.weights,
        found.capabilities.fingerprint,
        datetime.now(UTC).date().isoformat(),
        passed=all(finding.holds for finding in found.findings),
        findings=tuple(finding.text for finding in found.findings),
    )
    with failing_on(OSError):
        typer.echo(f"Wrote {verdict.write(verdicts.own_verdicts())}")
    if not verdict.passed:
        fail(f"{model} did not pass. With --short-windows auto, it runs full windows.", ExitCode.FAILED)
    typer.echo(f"{model} passed. With --short-windows auto, it runs short windows from its next start.")
