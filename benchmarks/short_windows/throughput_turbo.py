"""`short_throughput` on large-v3-turbo, with the few clips that a small machine has time for."""

from argparse import ArgumentParser, Namespace

from benchmarks.results import Measurement
from benchmarks.short_windows import throughput


def add_options(parser: ArgumentParser) -> None:
    throughput.add_options(parser, "openai/whisper-large-v3-turbo")


def measure(options: Namespace) -> Measurement:
    return throughput.compare(options, {throughput.SHORT: (4, 4.0)})
