"""`shortcue check`: validate a policy."""

from typing import Annotated

import typer

from controller.cli.exits import failing_on

PolicyFile = Annotated[str, typer.Argument(metavar="FILE", help="A policy file, or a ready policy's name.")]


def check(file: PolicyFile) -> None:
    """Validate a policy and say what it means. Exits with 2 if it has mistakes."""
    from controller.policy import PolicyError, load_policy
    from controller.policy.summary import likely_slips, summarise

    with failing_on(PolicyError):
        policy = load_policy(file)
        doubt = ", but see the notes: a name looks wrong" if any(likely_slips(policy)) else ""
        typer.echo("\n".join([f"{file}: ok{doubt}", *summarise(policy)]))
