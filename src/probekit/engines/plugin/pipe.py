"""The pipe that takes projected values from vLLM's first worker to the program that steps it.

A call to the workers would queue behind the next step, which they have begun by then, and so leave them idle after it.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import torch
from torch import Tensor

from probekit.engines.plugin.messages import FOLDER, receive, send

_NAME = "projected"
_PATIENCE = 60  # seconds. A token's values leave the device before the token does

Owners = Sequence[int | None]  # the sequence of each line. The requests with which vLLM warms up have none


class Receiver:
    """It is made first."""

    def __init__(self) -> None:
        os.mkfifo(Path(os.environ[FOLDER], _NAME))
        self._connection = _open()

    def next_step(self) -> Iterator[tuple[int | None, np.ndarray]]:
        if not self._connection.poll(_PATIENCE):
            raise RuntimeError("vLLM drew a token without the plugin.")
        content, values = receive(self._connection)
        return zip(content["owners"], values.reshape(len(content["owners"]), -1), strict=True)


class Sender:
    """A thread waits for the device and for the pipe, so that the worker waits for neither."""

    def __init__(self) -> None:
        self._copies = SimpleQueue[tuple[Owners, Tensor, torch.Event | None]]()
        threading.Thread(target=self._forward, args=(_open(),), daemon=True).start()

    def send(self, owners: Owners, projected: Tensor) -> None:
        copy, done = projected.to("cpu", non_blocking=True), None
        if not projected.is_cpu:
            done = torch.Event(projected.device, blocking=True)
            done.record()
        self._copies.put((owners, copy, done))

    def _forward(self, connection: Connection) -> None:
        while True:
            owners, copy, done = self._copies.get()
            if done is not None:
                done.synchronize()
            send(connection, {"owners": owners}, copy.numpy())


def _open() -> Connection:
    return Connection(os.open(Path(os.environ[FOLDER], _NAME), os.O_RDWR))  # which does not wait for the other end
