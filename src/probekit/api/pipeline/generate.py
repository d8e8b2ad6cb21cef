"""`generate`, whose thinking an exit probe may stop."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from probekit.api.pipeline.options import GenerateOrStopOptions
from probekit.core.console import say
from probekit.data.sets import load_problems
from probekit.data.shards import Shard
from probekit.engines.job import GenerationJob
from probekit.engines.registry import open_engine
from probekit.inference.monitoring import checks
from probekit.inference.monitoring.observer import ProbeObserver
from probekit.probes.saved import Probe


def open_generate(options: GenerateOrStopOptions) -> AbstractContextManager[GenerationJob]:
    return _open_stopped(options) if options.stop else GenerationJob.open(options)


class _StoppedJob(GenerationJob):
    probe: Probe

    def prepare(self) -> None:
        for difference in checks.require_same_weights(self.probe, self._engine.model, self._engine.fingerprint()):
            say(difference)
        super().prepare()


@contextmanager
def _open_stopped(options: GenerateOrStopOptions) -> Iterator[GenerationJob]:
    assert options.probe is not None
    probe, sampling = checks.load_live_probe(options.probe, options.transfer, "exit"), options.sampling
    generation = checks.generation_like(probe, options.given, sampling.samples)
    problems = load_problems(options.problems, options.sets, generation.seed)
    generation = checks.prefer_set_systems(generation, sampling.prompting, problems)
    model = checks.open_probed_model(options.loading, probe)
    for difference in checks.require_as_trained(probe, model, generation, problems):
        say(difference)
    observer = ProbeObserver(probe, model.checkpoint, checks.exit_rule(probe, generation.sampling))
    shard = Shard.parse(options.array.shard)
    with open_engine(options, checks.loading_like(probe, options.loading), model).with_observer(observer) as engine:
        job = _StoppedJob(engine, problems, options.out, generation, shard, is_users_file=True)
        job.probe = probe
        yield job
