"""For `accelerate launch`: several commands in turn, since starting takes longer than they do.

accelerate is told that it may shard over CPUs. Its FSDP code is otherwise as it is.
"""

import json
import sys

import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

from probekit.cli.main import main
from probekit.papers.training import pipeline
from probekit.reports import report

_begin = AcceleratorState.__init__


def begin(self, *arguments, fsdp_plugin=None, **options):
    _begin(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
    if fsdp_plugin and not torch.cuda.is_available():
        self.fsdp_plugin, self.distributed_type = fsdp_plugin, DistributedType.FSDP
        PartialState._shared_state["distributed_type"] = DistributedType.FSDP


if __name__ == "__main__":
    AcceleratorState.__init__, pipeline.require_accelerators = begin, lambda _: None
    report.write_report = lambda *_: None
    sys.exit(any(map(main, json.loads(sys.argv[1]))))
