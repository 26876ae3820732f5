"""Time Whisper's passes on a GPU, full encoders against short ones, and write an engine model of each.

The weights are random, so it needs no network: only PyTorch and numpy, and transformers for --check.
"""

import re
import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.gpu.whisper import PREFIX, SHAPES, VOCABULARY, Batch, Encoding, Whisper, captured
from benchmarks.results import Figure, Measurement
from triton_models.shared.engine import MAX_WINDOW_SAMPLES, SAMPLE_RATE_HZ
from triton_models.whisper_ct2.mel import log_mel

CLIPS_S = (2, 5, 10, 20)
MARGIN_S = 1  # of padding that a short encoder also computes
POSITIONS_PER_S = 50
STEP_BATCHES = (1, 2, 4, 8, 16, 32, 48, 64)
MOST_ERROR = 0.01  # half precision keeps three digits


def noise(audio_s: float, seed: int = 0) -> NDArray[np.float32]:
    return np.random.default_rng(seed).normal(0, 0.1, round(audio_s * SAMPLE_RATE_HZ)).astype(np.float32)


def encoded_silence(whisper: Whisper) -> Encoding:
    return whisper.encode(whisper.spectrogram(torch.zeros(1, MAX_WINDOW_SAMPLES, device=whisper.device)))


def median_ms(work: Callable[[], object], repeats: int) -> float:
    """By the host's clock, so with the cost of launching it and waiting for it, as an engine pays."""
    times_s = []
    for _ in range(2 * repeats):
        started_s = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times_s.append(time.perf_counter() - started_s)
    return 1000 * statistics.median(times_s[repeats:])  # the first half brings the clocks to speed


def encoder_times_ms(whisper: Whisper, mel: torch.Tensor, repeats: int) -> list[float]:
    """For each window: of the full encoder, and then of the short one at each of CLIPS_S."""
    full, silence = partial(whisper.encode, mel), encoded_silence(whisper)
    shorts = [partial(full, POSITIONS_PER_S * (clip_s + MARGIN_S), silence) for clip_s in CLIPS_S]
    return [median_ms(captured(work), repeats) / len(mel) for work in (full, *shorts)]


def time_encoders(whisper: Whisper, batches: list[int], repeats: int) -> Iterator[Figure]:
    """It prints every clip length, and yields the shortest at the first and last size of batch."""
    print("\nThe encoder's ms for each window, and how many times faster the short one is")
    print(f"{'batch':>5}{'full':>8}", *(f"{f'{clip_s} s clip':>14}" for clip_s in CLIPS_S))
    for size in batches:
        audio = torch.from_numpy(np.stack([noise(30, seed) for seed in range(size)])).to(whisper.device)
        full_ms, *shorts_ms = encoder_times_ms(whisper, whisper.spectrogram(audio), repeats)
        print(f"{size:5}{full_ms:8.2f}", *(f"{ms:8.2f} {full_ms / ms:4.1f}x" for ms in shorts_ms), flush=True)
        if size in (batches[0], batches[-1]):
            name = f"Short encoder, {CLIPS_S[0]} s clip, batch of {size}"
            yield Figure(name, shorts_ms[0], "ms", {"Full encoder": full_ms})


def measure_saving(whisper: Whisper, repeats: int) -> tuple[float, float]:
    """The ms that a lone window's short encoder would save with no audio, and adds for each second of it."""
    mel = whisper.spectrogram(torch.from_numpy(noise(30))[None].to(whisper.device))
    full_ms, *shorts_ms = encoder_times_ms(whisper, mel, repeats)
    per_second_ms, least_ms = statistics.linear_regression(CLIPS_S, shorts_ms)
    return full_ms - least_ms, max(per_second_ms, 0)


def measure_engine(whisper: Whisper, repeats: int) -> tuple[float, float, float]:
    """The milliseconds of a window's start, of a step, and that each running window adds to a step."""
    batch, clip = Batch(whisper, STEP_BATCHES[-1], max_starts=1), noise(10)

    def start_and_leave() -> None:
        batch.start([clip])
        batch.remove(0)

    start_ms = median_ms(start_and_leave, repeats)
    steps_ms = []
    for size in STEP_BATCHES:
        while batch.size < size:
            batch.start([clip])
        steps_ms.append(median_ms(batch.step, repeats))
    print("\nA decoding step's ms, by running windows")
    print(*(f"{size:7}" for size in STEP_BATCHES))
    print(*(f"{ms:7.2f}" for ms in steps_ms))
    per_window_ms, step_ms = statistics.linear_regression(STEP_BATCHES, steps_ms)
    return start_ms, max(step_ms, 0.01), max(per_window_ms, 0)


def reference_for(whisper: Whisper) -> torch.nn.Module:
    """transformers' Whisper with the same weights, in float32."""
    from transformers import WhisperConfig, WhisperModel

    shape = whisper.shape
    sizes = {"d_model": shape.width, "num_mel_bins": shape.mel_bins, "vocab_size": VOCABULARY}
    for stack, layers in (("encoder", shape.encoder_layers), ("decoder", shape.decoder_layers)):
        sizes[f"{stack}_layers"] = layers
        sizes[f"{stack}_attention_heads"] = shape.heads
        sizes[f"{stack}_ffn_dim"] = 4 * shape.width
    weights = {}
    for name, tensor in whisper.weights.items():
        if joined := re.fullmatch(r"(.*\.)(q?kv)(_proj\..*)", name):
            block, parts, ending = joined.groups()
            weights |= zip((block + part + ending for part in parts), tensor.chunk(len(parts)), strict=True)
        else:
            weights[name] = tensor
    with whisper.device:
        reference = WhisperModel(WhisperConfig(**sizes)).eval()
    # Keys have no bias there. It adds the same to all of a query's scores, so it changes nothing.
    reference.load_state_dict({name: each for name, each in weights.items() if "k_proj.bias" not in name})
    return reference


def errors(whisper: Whisper) -> Iterator[tuple[str, float]]:
    def error(found: torch.Tensor, right: torch.Tensor) -> float:
        return float((found.float() - right.float()).norm() / right.float().norm())

    reference = reference_for(whisper)
    clips = [noise(audio_s, seed) for seed, audio_s in enumerate((3, 30, 12))]
    mels = [torch.from_numpy(log_mel(c, whisper.shape.mel_bins))[None].to(whisper.device) for c in clips]
    encoded = [reference.encoder(mel).last_hidden_state for mel in mels]
    full = whisper.encode(mels[0].to(whisper.dtype))
    yield "the encoder", error(full.output, encoded[0])
    # Given the rest of this very window in place of silence, the short encoder must be exact.
    first = 2 * POSITIONS_PER_S
    short = whisper.encode(mels[0].to(whisper.dtype), first, full)
    yield "the short encoder", error(short.output[:, :first], encoded[0][:, :first])

    batch, texts = Batch(whisper, max_batch=3, max_starts=2), [list(PREFIX) for _ in clips]

    def step(*windows: int) -> Iterator[float]:
        for row, (window, token) in enumerate(zip(windows, batch.step(), strict=True)):
            text = torch.tensor([texts[window]], device=whisper.device)
            last = reference.decoder(text, encoder_hidden_states=encoded[window]).last_hidden_state[0, -1]
            yield error(batch.logits[row], reference.decoder.embed_tokens.weight @ last)
            texts[window].append(token)

    batch.start(clips[:1])
    found = [*step(0), *step(0)]
    batch.start(clips[1:])
    found += [*step(0, 1, 2), *step(0, 1, 2)]
    batch.remove(0)
    found += [*step(2, 1), *step(2, 1)]
    yield "logits from audio, as windows join and leave", float(np.max(found))


def engine_files(output: Path | None) -> tuple[Path | None, Path | None]:
    return output, output and output.with_stem(f"{output.stem}-short")


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--shape", choices=list(SHAPES), default="large-v3", help="toy also runs on a CPU")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 2, 4, 8, 16], help="of the encoder")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--check", action="store_true", help="first compare the results with transformers'")
    parser.add_argument(
        "--output", "-o", type=Path, help="a new file for the engine model, and NAME-short.yaml"
    )


@torch.no_grad()
def measure(options: Namespace) -> Measurement:
    if min(options.repeats, *options.batches) < 1:
        raise SystemExit("--batches and --repeats must be at least 1")
    for file in engine_files(options.output):
        if file and (file.exists() or not file.parent.is_dir()):
            raise SystemExit(f"{file} must be a new file in a folder that exists; choose another --output")
    if options.shape != "toy" and not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU")
    whisper = Whisper(SHAPES[options.shape])
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
    method = f"PyTorch {torch.__version__} runs a network of the shape {options.shape} on {device}."
    for what, error in errors(whisper) if options.check else ():
        print(f"Relative error of {what}, against transformers: {error:.1e}")
        if not error <= MOST_ERROR:
            raise SystemExit(f"that is over {MOST_ERROR:.0%}")
    figures = list(time_encoders(whisper, options.batches, options.repeats))
    start_ms, step_ms, per_window_ms = measure_engine(whisper, options.repeats)
    saved_ms, per_second_ms = measure_saving(whisper, options.repeats)
    starts = {
        "Full": f"start: {start_ms:.2f}ms",
        "Short": f"start: {max(start_ms - saved_ms, 0):.2f}ms\n  per_audio_second: {per_second_ms:.4f}ms",
    }
    for (windows, start), file in zip(starts.items(), engine_files(options.output), strict=True):
        engine = (
            f"# {windows} windows, on random weights. {method}\nversion: 1\nbatching:\n"
            f"  step: {step_ms:.2f}ms\n  step_per_window: {per_window_ms:.4f}ms\n  {start}\n"
            f"  max_batch: {STEP_BATCHES[-1]}\n"
        )
        print(f"\n{engine}")
        if file:
            file.write_text(engine, "utf-8")
    figures += [Figure("Starting a window", start_ms, "ms"), Figure("A decoding step", step_ms, "ms")]
    return Measurement(method, figures)
