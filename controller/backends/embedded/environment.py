"""Triton's own Python environment, and the slow steps of a first start: each is shown, and is done once.

The daemon's environment may have numpy 2, which corrupts tensors. Triton's is built on a Python that it can
embed: one with a shared libpython, and with wheels for numpy 1.
"""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes.util import find_library
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from uv import find_uv_bin

from controller.folders import cache_folder

USE_ANOTHER_TRITON = (
    "Run Triton on another machine or in a container, and start `shortcue serve --triton HOST:PORT`."
)
_MARKER = ".complete"
_MAX_QUOTED_LINES = 8
# Installed without their dependencies, so these are all that the environment holds.
_PACKAGES = (
    "nvidia-pytriton==0.7.0",
    "numpy==1.26.4",
    "ctranslate2==4.9.4",
    "pyyaml==6.0.5",
    "tokenizers==1.0.0",
    "onnxruntime==1.32.0",
    "onnx==1.24.0",
    "ml-dtypes==0.5.4",
    "protobuf==6.33.6",
    "typing-extensions==4.16.0",
)
_GPU_PACKAGES = ("nvidia-cublas-cu12==12.8.4.1",)
_STUB = "triton_python_backend_stub"
_VERSIONS = ("3.12", "3.11")
_LEAST_GLIBC = (2, 35)
_DESCRIBE = """
import json, sys, sysconfig
folders = [sysconfig.get_config_var("LIBDIR") or "", sys.base_prefix + "/lib"]
print(json.dumps(["%d.%d" % sys.version_info[:2], sys._base_executable, folders]))
"""
_ADVICE = (
    "Install one (`apt install python3.11 libpython3.11`, or `uv python install 3.12`) and put it on PATH. "
    f"Or: {USE_ANOTHER_TRITON}"
)


class EmbeddedTritonError(Exception):
    """The embedded Triton cannot run. The message gives the cause and what to do instead."""


def announce(step: str) -> None:
    print(step, file=sys.stderr, flush=True)


def is_built(folder: Path) -> bool:
    return (folder / _MARKER).exists()


def build_once(folder: Path, build: Callable[[], None], *, usable: Callable[[], bool] = lambda: True) -> None:
    """Run `build` unless it has already filled `folder`, here or in another process.

    The marker is written last, so whatever an interrupted build left behind is thrown away.
    """
    if is_built(folder) and usable():
        return
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_name(folder.name + ".lock"))
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            announce(f"Waiting for another shortcue to finish {folder}")
            held = lock.acquire()
        with held:
            if not (is_built(folder) and usable()):
                (folder / _MARKER).unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)
                build()
                (folder / _MARKER).touch()
    except OSError as error:
        raise EmbeddedTritonError(
            f"Cannot write {folder}: {error.strerror or error}. "
            "Set XDG_CACHE_HOME to a folder that you can write to and that has room."
        ) from None


def run_step(
    command: Sequence[str | Path],
    *,
    failure: str,
    advice: str = "",
    variables: Mapping[str, str] | None = None,
    show_progress: bool = False,
) -> str:
    """Return the command's output, or raise with the end of what it complained of."""
    try:
        done = subprocess.run(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=None if show_progress else subprocess.PIPE,
            errors="replace",
        )
    except OSError as error:
        raise EmbeddedTritonError(f"{failure}: {error}\n{advice}".strip()) from None
    if done.returncode != 0:
        complaint = "the error is shown above." if show_progress else done.stderr.strip()
        cause = "\n".join(complaint.splitlines()[-_MAX_QUOTED_LINES:]) or f"exit status {done.returncode}"
        raise EmbeddedTritonError(f"{failure}: {cause}\n{advice}".strip())
    return done.stdout


@dataclass(frozen=True, slots=True)
class Interpreter:
    executable: Path
    version: str
    libpython: Path


@dataclass(frozen=True, slots=True)
class Environment:
    folder: Path

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def site_packages(self) -> Path:
        return next(self.folder.glob("lib/python3.*/site-packages"))

    @property
    def triton(self) -> Path:
        return self.site_packages / "pytriton" / "tritonserver"

    @property
    def has_gpu_libraries(self) -> bool:
        return self._cublas.is_dir()

    @property
    def variables(self) -> dict[str, str]:
        """Triton's stub finds its environment by the first `python3` on PATH, and by nothing else."""
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        libraries = [self._libpython, self._cublas, os.environ.get("LD_LIBRARY_PATH")]
        return variables | {
            "PATH": os.pathsep.join([str(self.python.parent), *os.get_exec_path()]),
            "LD_LIBRARY_PATH": os.pathsep.join(str(folder) for folder in libraries if folder),
            # numpy's spinning threads would take cores from CTranslate2's.
            "OPENBLAS_NUM_THREADS": "1",
            # glibc would hand the decoder's buffers back after every call, and fault them in at the next.
            "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
            "MALLOC_TRIM_THRESHOLD_": str(256 * 2**20),
            "MALLOC_TOP_PAD_": str(64 * 2**20),
        }

    @property
    def _cublas(self) -> Path:
        return self.site_packages / "nvidia" / "cublas" / "lib"

    @property
    def _libpython(self) -> Path:
        """It holds only a link, so that the rest of that Python's libraries shadow nothing."""
        return self.folder / "libpython"

    def fit_triton_to(self, interpreter: Interpreter) -> None:
        """Once Triton is installed: give it the stub and the shared library of this environment's Python."""
        stub = self.triton / "python_backend_stubs" / interpreter.version / _STUB
        shutil.copy(stub, self.triton / "backends" / "python")
        self._libpython.mkdir()
        (self._libpython / interpreter.libpython.name).symlink_to(interpreter.libpython)

    def is_usable(self) -> bool:
        """False once the Python that it was built on has been removed."""
        return self.python.exists() and any(link.exists() for link in self._libpython.glob("*"))

    def check_numpy(self) -> None:
        version = run_step(
            [self.python, "-c", "from importlib.metadata import version; print(version('numpy'))"],
            variables=self.variables,
            failure="Triton's environment is damaged",
            advice=f"Delete {self.folder}; the next start builds it again.",
        ).strip()
        if not version.startswith("1."):
            raise EmbeddedTritonError(
                f"Triton's environment has numpy {version}, with which Triton silently corrupts audio. "
                f"Delete {self.folder}; the next start builds it again with numpy 1."
            )


def prepare_environment() -> Environment:
    _check_platform()
    packages = _PACKAGES + (_GPU_PACKAGES if find_library("cuda") else ())
    digest = hashlib.sha256(json.dumps([platform.machine(), packages]).encode()).hexdigest()[:12]
    environment = Environment(cache_folder() / "triton" / digest)
    build_once(environment.folder, lambda: _build(environment, packages), usable=environment.is_usable)
    environment.check_numpy()
    return environment


def _build(environment: Environment, packages: Sequence[str]) -> None:
    interpreter = find_interpreter()
    announce(f"First start: installing Triton and CTranslate2 in {environment.folder}")
    # Run from the cache, so that the settings of whatever project the user is in do not apply.
    uv: list[str | Path] = [find_uv_bin(), "--directory", environment.folder.parent]
    run_step(
        [*uv, "venv", "--no-project", "--python", interpreter.executable, environment.folder],
        failure="Could not create Triton's environment",
        advice=USE_ANOTHER_TRITON,
    )
    run_step(
        [*uv, "pip", "install", "--no-deps", "--no-build", "--python", environment.python, *packages],
        failure="Could not install Triton",
        advice="The first start needs the network, or a package mirror named in UV_DEFAULT_INDEX; "
        f"later starts do not. Or: {USE_ANOTHER_TRITON}",
        show_progress=True,
    )
    environment.fit_triton_to(interpreter)


def _check_platform() -> None:
    system, (library, version) = platform.system(), platform.libc_ver()
    if system != "Linux":
        found = "macOS" if system == "Darwin" else system
    elif library != "glibc":
        found = "a Linux without glibc"
    elif tuple(map(int, version.split(".")[:2])) < _LEAST_GLIBC:
        found = f"a Linux with glibc {version}"
    else:
        return
    raise EmbeddedTritonError(
        "The embedded Triton needs Linux with glibc 2.35 or later (Ubuntu 22.04, Debian 12), and this is "
        f"{found}. Run shortcue in a Linux container or in WSL 2. Or: {USE_ANOTHER_TRITON}"
    )


def find_interpreter() -> Interpreter:
    """Prefer the running Python, then any that is installed, and last have uv download one."""
    if found := _first_suitable():
        return found
    announce("Downloading Python 3.12 for Triton")
    failure = "Triton needs Python 3.11 or 3.12 with a shared libpython. None is installed"
    run_step(
        [find_uv_bin(), "python", "install", "3.12", "--no-bin", "--install-dir", cache_folder() / "python"],
        failure=f"{failure}, and downloading one failed",
        advice=_ADVICE,
        show_progress=True,
    )
    if found := _first_suitable():
        return found
    raise EmbeddedTritonError(f"{failure}. {_ADVICE}")


def _describe(executable: Path) -> Interpreter | None:
    """None if Triton cannot embed it, which it also cannot from a path that is not ASCII."""
    try:
        output = subprocess.check_output(
            [executable, "-I", "-c", _DESCRIBE],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=20,
        )
        version, base_executable, folders = json.loads(output)
    except (OSError, subprocess.SubprocessError, ValueError):
        return None
    libraries = (Path(folder, f"libpython{version}.so.1.0") for folder in folders)
    libpython = next(filter(Path.is_file, libraries), None)
    if version not in _VERSIONS or libpython is None or not base_executable.isascii():
        return None
    return Interpreter(Path(base_executable).resolve(), version, libpython)


def _first_suitable() -> Interpreter | None:
    return next(filter(None, map(_describe, _candidates())), None)


def _candidates() -> Iterator[Path]:
    yield Path(sys.executable)
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for version in _VERSIONS:
        for folder in os.get_exec_path():
            if found := shutil.which(f"python{version}", path=folder):
                yield Path(found)
        yield from sorted(pyenv.glob(f"versions/{version}.*/bin/python{version}"), reverse=True)
    uv_folder = subprocess.run([find_uv_bin(), "python", "dir"], capture_output=True, text=True).stdout
    for managed in (cache_folder() / "python", Path(uv_folder.strip())):
        yield from sorted(managed.glob("cpython-3.1[12].*/bin/python3"), reverse=True)
