"""Real processes to kill. They are forked from one that has done the slow imports, so each starts at once."""

import errno
import multiprocessing
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "probekit.api.pipeline.run",
        "probekit.reports.report",
        "probekit.cli.output",
        "transformers.models.qwen3.modeling_qwen3",
        "pytest",
    ]
)
_CHANGES = ("os.mkdir", "os.rename", "os.link", "os.remove", "os.truncate")


class Command:
    """`probekit` with these arguments. A step is one change to a file under `folder`.

    `fault` is a signal to receive just before step `at`, or "full" for a disk with no room from then on.
    `file_limit` makes the system kill the process in the middle of the write that takes a file past that size.
    """

    def __init__(self, arguments, folder, fault=None, at=None, file_limit=None):
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._steps, self._output = _CONTEXT.RawValue("i", 0), _CONTEXT.RawArray("c", 2**16)
        settings = (list(map(str, arguments)), str(folder), self._steps, self._output, fault, at, file_limit)
        self.process = _CONTEXT.Process(target=_child, args=(*settings, dict(os.environ)))
        self.process.start()

    def wait(self):
        self.process.join(120)
        self.process.kill()
        return self.process.exitcode

    def reach(self, step):
        while self.steps < step:
            assert self.process.is_alive(), self.output
            time.sleep(0.001)

    def resume(self):
        with suppress(ProcessLookupError):
            os.kill(self.process.pid, signal.SIGCONT)

    def finish(self):
        assert self.wait() == 0, self.output
        return self

    @property
    def steps(self):
        return self._steps.value

    @property
    def output(self):
        return self._output.value.decode(errors="replace")


class _Tail:
    def __init__(self, shared):
        self._shared = shared

    def write(self, text):
        self._shared.value = (self._shared.value + text.encode())[-60_000:]

    def flush(self):
        pass

    def isatty(self):
        return False


def _child(arguments, folder, steps, output, fault, at, file_limit, environment):
    os.environ.update(environment)  # the fork server has that of the first test to start one
    import torch

    import probekit.reports.report
    import probekit.store.writer
    from probekit.cli.main import program

    def watch(event, details):
        opens = event == "open" and details[2] & os.O_CREAT
        if (opens or event in _CHANGES) and str(details[0]).startswith(folder):
            steps.value += 1
            if fault == "full":
                if steps.value >= at and event != "os.remove":
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            elif steps.value == at:
                os.kill(os.getpid(), fault)

    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it ignored
    probekit.store.writer.part_traces = lambda _: 4  # so that a small job has many parts
    probekit.reports.report.write_report = lambda *_: None  # it only redraws finished files, and slowly
    if file_limit:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    sys.addaudithook(watch)
    sys.argv, sys.stdout, sys.stderr = ["probekit", *arguments], _Tail(output), _Tail(output)
    program()
