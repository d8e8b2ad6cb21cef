"""The kinds of probe. Each is a `Head`, and is registered by the `kind` that its file records."""

from probekit.probes.heads.attention import AttentionHead
from probekit.probes.heads.base import Head
from probekit.probes.heads.exit import ExitHead
from probekit.probes.heads.linear import LinearHead
from probekit.probes.heads.parts import StepHead, TokenHead
from probekit.probes.heads.stacked import StackedHead

HEADS: dict[str, type[Head]] = {
    LinearHead.kind: LinearHead,
    StackedHead.kind: StackedHead,
    ExitHead.kind: ExitHead,
    StepHead.kind: StepHead,
    TokenHead.kind: TokenHead,
    AttentionHead.kind: AttentionHead,
}
