from dataclasses import asdict, astuple, replace

import numpy as np
import pytest

from controller.backends.triton.tensors import read_capabilities, read_counts
from triton_models.shared.contract import (
    ContractError,
    Prefix,
    WindowCounts,
    read_prefix,
    read_windows,
    write_description,
)
from triton_models.shared.engine import Capabilities

CAN = Capabilities(weights="test", max_tokens=224, languages=("en", "de"))


def tensors(prefix="", options=None, wav=(0.1, 0.2, 0.3), length=None):
    row = {
        "WAV": np.array([wav], dtype=np.float32),
        "TEXT_PREFIX": np.array([[prefix.encode()]], dtype=object),
    }
    if options is not None:
        row["OPTIONS"] = np.array([[options]], dtype=object)
    if length is not None:
        row["WAV_LENS"] = np.array([[length]], dtype=np.int32)
    return row


@pytest.mark.parametrize(
    ("text", "prefix"),
    [
        ("", Prefix()),
        ("<|startoftranscript|>", Prefix()),
        ("<|startoftranscript|><|yue|><|translate|><|notimestamps|>\n", Prefix("yue", "translate")),
        ("<|startofprev|> a\nb<|startoftranscript|><|de|><|transcribe|>", Prefix("de", prompt=" a\nb")),
    ],
)
def test_prefixes(text, prefix):
    assert read_prefix(text) == prefix


def test_the_daemon_reads_every_capability_that_a_model_publishes():
    description = write_description(CAN, WindowCounts(), 0, None)
    expected = asdict(CAN) | {"languages": {"en", "de"}, "times_are_free": True}
    assert asdict(read_capabilities(description)) == expected


@pytest.mark.parametrize(("waiting", "expected"), [(3, (7, 2, 3)), (9, (7, 0, 5)), (None, (7, None, None))])
def test_open_windows_are_split_into_running_and_waiting_if_the_engine_tells(waiting, expected):
    assert astuple(read_counts(write_description(CAN, WindowCounts(open=5), 7, waiting))) == expected


def test_a_description_without_counts_gives_none():
    assert read_counts('{"windows": {"open": 5, "finished": 7, "cancelled": 0, "failed": 0}}') is None


def test_options_outrank_the_prefix_but_not_the_models_cap():
    given = tensors("<|startoftranscript|><|de|>", b'{"detect_language": true, "max_tokens": 999}', length=2)
    (window,) = read_windows(given, CAN)
    assert (window.language, window.max_tokens, len(window.samples)) == (None, 224, 2)
    assert not np.shares_memory(window.samples, given["WAV"])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (tensors("english"), "TEXT_PREFIX must look like"),
        (tensors("<|startoftranscript|><|fr|>"), "language 'fr'"),
        (tensors(options=b"{"), "not JSON"),
        (tensors(options=b"\xff"), "not UTF-8"),
        (tensors(options=b"[]"), "JSON object"),
        (tensors(options=b'{"word": true}'), "no key 'word'"),
        (tensors(options=b'{"words": "yes"}'), "type bool"),
        (tensors(options=b'{"temperature": NaN}'), "from 0 to 2"),
        (tensors(options=b'{"max_tokens": 0}'), "at least 1"),
        (tensors(options=b'{"words": true}'), "cannot give word times"),
        (tensors(length=4), "WAV_LENS is 4"),
        (tensors(length=-1), "WAV_LENS is -1"),
        (tensors(wav=np.zeros(480_001)), "at most 480000"),
        (tensors(wav=[np.nan]), "NaN"),
    ],
)
def test_a_bad_request_is_told_its_fault(given, cause):
    with pytest.raises(ContractError, match=cause):
        read_windows(given, replace(CAN, gives_words=False))
