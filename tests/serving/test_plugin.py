"""The parts of the plugin that need torch alone."""

import numpy as np
import pytest
import torch
from torch import nn

from probekit.engines.plugin.messages import FOLDER, ProjectionHook
from probekit.engines.plugin.pipe import Receiver, Sender
from probekit.engines.plugin.projections import Projections

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HOOKS = [ProjectionHook(0, paths, "output") for paths in (["mlp"], [""], ["mlp", "shared"])]


class Block(nn.Module):
    """One rank's. Like vLLM's, it returns its output beside the stream."""

    def __init__(self):
        super().__init__()
        self.mlp, self.shared = nn.Identity(), nn.Identity()

    def forward(self, mlp, shared, stream):
        return self.mlp(mlp) + self.shared(shared), stream


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_partial_sums_are_added_over_the_ranks_and_whole_values_are_not(ranks):
    generator, tokens, width = torch.Generator().manual_seed(0), 600, 48

    def normal(*shape):
        return torch.randn(*shape, generator=generator).to(DEVICE)

    def whole(parts):  # each rank may round it in its own way
        return parts.sum(0) * (1 + 1e-3 * normal(ranks, tokens, width))

    mlp, shared, stream = normal(3, ranks, tokens, width)
    mlp[..., 0] += 30  # a large value, to which every rank adds about as much
    wanted = [mlp.sum(0), (mlp + shared + stream).sum(0), (mlp + shared).sum(0)]
    is_reduced = (torch.arange(tokens, device=DEVICE) % 2 == 0)[:, None]  # a kernel may reduce only some batches
    given = [torch.where(is_reduced, whole(each), each) for each in (mlp, shared)] + [whole(stream)]
    weights, lines = [(normal(width), normal(width, columns) / width) for columns in (3, 1, 2)], []
    for rank in range(ranks):
        block, projections = Block(), Projections(1024, DEVICE, (lambda _: torch.stack(lines)) if ranks > 1 else None)
        for hook, (centre, matrix) in zip(HOOKS, weights, strict=True):
            projections.attach(block, hook, centre, matrix)
        block(*(each[rank] for each in given))
        lines.append(torch.cat(projections.buffers, dim=1)[:tokens])
    expected = [(values - centre) @ matrix for values, (centre, matrix) in zip(wanted, weights, strict=True)]
    torch.testing.assert_close(projections.total(lines[0]), torch.cat(expected, dim=1), atol=0.01 * ranks, rtol=0)


def test_without_hooks_there_is_nothing_to_gather():
    projections = Projections(8, DEVICE, pytest.fail)
    assert not projections.buffers and projections.total(torch.zeros(3, 0, device=DEVICE)).shape == (3, 0)


def test_a_worker_goes_on_while_nobody_reads_its_values(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER, str(tmp_path))
    receiver, sender, steps = Receiver(), Sender(), torch.randn(4, 512, 100, device=DEVICE)  # each overfills a pipe
    for step in steps:
        sender.send([None, *range(511)], step)
    for step in steps:
        owners, values = zip(*receiver.next_step(), strict=True)
        assert owners == (None, *range(511)) and np.array_equal(values, step.cpu())
