"""Runs short windows on ONNX Runtime, since CTranslate2's encoder cannot attend to kept keys and values."""

from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from triton_models.shared.short_windows import POSITIONS, reference_sound
from triton_models.whisper_ct2.mel import log_mel

Floats = NDArray[np.float32]

_FRAMES_A_POSITION = 2
_VNNI_FLAGS = {b"avx512_vnni", b"avx_vnni"}


class ShortEncoder:
    """It blocks, and is safe from any thread."""

    runtime = f"ONNX Runtime {onnxruntime.__version__}"

    def __init__(self, folder: Path, *, bins: int, width: int, threads: int) -> None:
        """Load a folder that `encoder_graph` wrote. All callers share the `threads`."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Idle threads that spin would take cores from the decoder.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Without VNNI, x86's fastest int8 product overflows. The other is exact, and less than half as fast.
        if not _VNNI_FLAGS & set(Path("/proc/cpuinfo").read_bytes().split()):
            options.add_session_config_entry("session.x64quantprecision", "1")
        self._session = onnxruntime.InferenceSession(
            folder / "encoder.onnx", options, providers=["CPUExecutionProvider"]
        )
        self._bins = bins
        names = [each.name for each in self._session.get_outputs()]
        self._kept = dict.fromkeys(names, np.zeros((1, 0, width), dtype=np.float32))
        self._kept = dict(zip(names, self._run(names, reference_sound(), POSITIONS), strict=True))

    def encode(self, samples: Floats, live: int) -> Floats:
        """Return [1500, width], of which the first `live` positions are computed. 1500 is the full pass."""
        (encoded,) = self._run(["encoded"], samples, live)
        return np.concatenate([encoded[0], self._kept["encoded"][0, live:]])

    def _run(self, outputs: list[str], samples: Floats, live: int) -> list[Floats]:
        frames = _FRAMES_A_POSITION * (live + 1)  # the convolutions look past the last live position
        inputs = {f"kept_{name}": kept[:, live:] for name, kept in self._kept.items() if name != "encoded"}
        mel = log_mel(samples, self._bins)[np.newaxis, :, :frames]
        return list(self._session.run(outputs, {"mel": mel, "live": np.array([live]), **inputs}))
