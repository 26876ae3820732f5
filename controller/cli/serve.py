"""`shortcue serve`: the daemon's options. Each kind of backend has the option of its name."""

from pathlib import Path
from typing import Annotated, Any

import typer

from controller.cli.exits import checking
from controller.cli.triton import Batch, ComputeType, Device, Instances, ShortWindows, Threads


def _pem(purpose: str) -> Any:
    return typer.Option(metavar="FILE", help=purpose, readable=False, rich_help_panel="TLS (PEM files)")


def serve(
    context: typer.Context,
    policy: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|NAME",
            envvar="SHORTCUE_POLICY",
            help="A policy file with the SLOs, or a ready one such as mixed.",
        ),
    ] = None,
    triton: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HOST:PORT",
            help="A Triton server's gRPC address. Repeat it for each replica, or give a DNS name "
            "that has them all.",
        ),
    ] = None,
    openai: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            help="An OpenAI-compatible server, such as vLLM's at http://localhost:8000/v1. Repeat it for "
            "each replica. Its key is read from SHORTCUE_BACKEND_API_KEY.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="With --triton or --openai, the server's model (default: its only Whisper). Otherwise a "
            "Hugging Face name or a folder for the embedded Triton (default: openai/whisper-base).",
        ),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The HTTP port; 0 takes a free one.")] = 8080,
    grpc_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="Also serve Triton's APIs: gRPC here, REST on --port."),
    ] = None,
    drain: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long SIGTERM lets accepted requests finish.")
    ] = 25.0,
    no_jobs: Annotated[
        bool, typer.Option("--no-jobs", help="Refuse stored jobs, as a daemon with no lasting disk must.")
    ] = False,
    tls_cert: Annotated[Path | None, _pem("The certificate chain for HTTP and gRPC over TLS.")] = None,
    tls_key: Annotated[Path | None, _pem("Its key, unless that is in the same file.")] = None,
    tls_client_ca: Annotated[Path | None, _pem("Clients need a certificate from this authority.")] = None,
    backend_ca: Annotated[Path | None, _pem("Reach backends over TLS, trusting this authority.")] = None,
    backend_cert: Annotated[Path | None, _pem("The client certificate to show to backends.")] = None,
    backend_key: Annotated[Path | None, _pem("Its key, unless that is in the same file.")] = None,
    device: Device = None,
    instances: Instances = None,
    threads: Threads = None,
    batch: Batch = None,
    compute_type: ComputeType = None,
    short_windows: ShortWindows = "auto",
) -> None:
    """Serve the OpenAI Audio API, in front of Triton or vLLM, or with a Triton embedded."""
    from controller.backends.embedded import EmbeddedTritonError, Tuning
    from controller.backends.server import KINDS
    from controller.cli.serving import ServeOptions, run
    from controller.tls import TlsFiles

    with checking(None, EmbeddedTritonError):
        tuning = Tuning(device, instances, threads, batch, compute_type, short_windows)
    options = ServeOptions(
        policy=policy,
        addresses={kind: context.params[kind] for kind in KINDS if context.params[kind]},
        model=model,
        host=host,
        port=port,
        grpc_port=grpc_port,
        drain_s=drain,
        takes_jobs=not no_jobs,
        api_tls=TlsFiles(tls_cert, tls_key, tls_client_ca),
        backend_tls=TlsFiles(backend_cert, backend_key, backend_ca),
        tuning=tuning,
    )
    run(options)
