"""Controls: baselines that need a model. Each is another store of the same traces, probed in the same folds."""

from probekit.probes.controls.base import Control
from probekit.probes.controls.embedding import Embedding
from probekit.probes.controls.other_model import OtherModel, OtherStores
from probekit.probes.controls.p_true import OpenWorkers, PTrue
from probekit.probes.options import StudyOptions


def open_controls(options: StudyOptions, own_model: OpenWorkers | None = None) -> list[Control]:
    """Those that were asked for. This finds their models, and loads no weights."""
    controls: list[Control] = [PTrue(own_model, options.device)] if options.p_true else []
    if options.control_embedding:
        controls.append(Embedding(options.control_embedding, options.device))
    if options.control_model:
        controls.append(OtherModel(options.control_model, options.device))
    if options.control_stores:
        controls.append(OtherStores(options.control_stores))
    return controls
