"""Finding vLLM, starting it as a process of its own, and stopping it."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import safetensors.numpy

import probekit.core
from probekit.core.errors import ProbekitError
from probekit.engines.plugin.messages import FOLDER, PROJECTIONS, SETUP, Setup, receive, send

VERSIONS = (0, 32), (0, 36)  # the first and the last that are supported
_PYTHON = "PROBEKIT_VLLM_PYTHON"
_PRINT_VERSION = (  # without importing vLLM, which takes ten seconds
    "import importlib.util, runpy; folder, = importlib.util.find_spec('vllm').submodule_search_locations; "
    "print(runpy.run_path(folder + '/_version.py')['__version__'])"
)
_PRINT_GPUS = "from torch import cuda; print([cuda.get_device_capability(i)[0] for i in range(cuda.device_count())])"
_DEFAULTS = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
_CAUSE = re.compile(r"\w*(?i:error): .*")


def find_vllm(given: Path | None) -> tuple[Path, str]:
    """The Python that has vLLM, and vLLM's version."""
    program = shutil.which("vllm")
    beside_program = program and Path(program).resolve().with_name("python")
    named = given or os.environ.get(_PYTHON) or (sys.executable if find_spec("vllm") else beside_program)
    if not named:
        raise ProbekitError(
            "--engine vllm finds no vLLM. Install it, in an environment of its own if you like, and give that "
            f"environment's Python as --vllm-python or in {_PYTHON}."
        )
    python = Path(shutil.which(named) or named).absolute()
    python = python / "bin/python" if python.is_dir() else python
    try:
        version = subprocess.check_output([python, "-c", _PRINT_VERSION], text=True, stderr=subprocess.DEVNULL).strip()
        release = tuple(map(int, version.split(".")[:2]))
    except (OSError, ValueError, subprocess.CalledProcessError):
        raise ProbekitError(f"{python} is not a Python that has vLLM. Give one as --vllm-python.") from None
    if not VERSIONS[0] <= release <= VERSIONS[1]:
        first, last = (".".join(map(str, each)) for each in VERSIONS)
        raise ProbekitError(
            f"{python} has vLLM {version}, and probekit supports {first} to {last}. Install one of those; or, to "
            "sample without a probe, start `vllm serve` yourself and give --server."
        )
    return python, version


def gpu_generations(python: Path) -> list[int]:
    """The major compute capability of each GPU that vLLM's torch sees. Ours may be another build."""
    return _gpu_generations(python, os.environ.get("CUDA_VISIBLE_DEVICES"))


@cache
def _gpu_generations(python: Path, _visible: str | None) -> list[int]:
    safe = os.environ | {"PYTHONSAFEPATH": "1"}
    asked = subprocess.run([python, "-c", _PRINT_GPUS], env=safe, text=True, capture_output=True, check=False)
    if asked.returncode:
        cause = asked.stderr.strip().rpartition("\n")[2]
        raise ProbekitError(f"The torch of {python} does not work. {cause} -- Install vLLM there again.")
    return json.loads(asked.stdout.splitlines()[-1])


class VllmProcess:
    """It is ready when it has been made."""

    def __init__(self, python: Path, setup: Setup, tensors: Mapping[str, np.ndarray], gpu: int | None) -> None:
        folder = Path(tempfile.mkdtemp(prefix="probekit-vllm-"))
        (folder / SETUP).write_text(json.dumps(setup))
        safetensors.numpy.save_file(dict(tensors), folder / PROJECTIONS)
        share_package(folder)
        self._log, (ours, theirs) = folder / "vllm.log", socket.socketpair()
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [python, "-m", "probekit.engines.plugin.engine", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=_environment(python, folder, setup, gpu),
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that Ctrl-C reaches us alone
            )
        self._connection = Connection(ours.detach())
        self.stop = weakref.finalize(self, _stop, self._process, self._connection, folder, os.getpid())
        try:
            self.context_length: int = self.receive()[0]["context"]
        except BaseException:
            self.stop()
            raise

    def send(self, content: dict[str, Any]) -> None:
        try:
            send(self._connection, content)
        except OSError:
            raise self._failure() from None

    def receive(self) -> tuple[dict[str, Any], np.ndarray]:
        try:
            while not self._connection.poll(1):
                self.require_running()  # one of its workers may still hold the socket
            return receive(self._connection)
        except (EOFError, OSError):
            raise self._failure() from None

    @property
    def has_more(self) -> bool:
        return self._connection.poll()

    def require_running(self) -> None:
        if self._process.poll() is not None:
            raise self._failure()

    def _failure(self) -> ProbekitError:
        if not self.stop.alive:
            return ProbekitError("vLLM has been stopped.")
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        text = self._log.read_text(errors="replace")
        with tempfile.NamedTemporaryFile("w", prefix="probekit-vllm-", suffix=".log", delete=False) as kept:
            kept.write(text)
        causes = dict.fromkeys(each[:600] for each in _CAUSE.findall(text))
        cause = " ".join(list(causes)[-2:]) or f"Its exit status was {self._process.returncode}."
        self.stop()
        return ProbekitError(f"vLLM stopped. {cause} -- Check --vllm-options. Its whole output is in {kept.name}.")


def share_package(folder: Path) -> None:
    """Let another Python import ours from there, without the __init__ that imports all the rest."""
    (folder / "probekit").mkdir()
    (folder / "probekit/__init__.py").write_text(f"__path__ = [{str(Path(probekit.core.__file__).parents[1])!r}]")


def _environment(python: Path, folder: Path, setup: Setup, gpu: int | None) -> dict[str, str]:
    environment = _DEFAULTS | os.environ | {FOLDER: str(folder), "PYTHONSAFEPATH": "1"}
    for name, first in (("PYTHONPATH", folder), ("PATH", python.parent)):  # it runs compilers from its environment
        environment[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
    if setup.observed:  # the cache's keys know nothing of our hooks
        environment["VLLM_DISABLE_COMPILE_CACHE"] = "1"
    if gpu is not None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[gpu] if visible else str(gpu)
    return environment


def _stop(process: subprocess.Popen[bytes], connection: Connection, folder: Path, owner: int) -> None:
    """It returns once the workers have gone too, since only then is their memory free."""
    if os.getpid() != owner:
        return
    workers = []
    with suppress(psutil.Error):
        workers = psutil.Process(process.pid).children(recursive=True)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    psutil.wait_procs(workers, timeout=10)
    connection.close()
    shutil.rmtree(folder, ignore_errors=True)
