"""The options for sharing a job among workers, or among the jobs of an array."""

from probekit.core.errors import ProbekitError
from probekit.core.options import Options, option
from probekit.data.shards import Shard


class RayOptions(Options):
    workers: int | None = option(
        "run this many copies of the model on Ray, which is started here unless --ray-address is given", None, least=1
    )
    ray_address: str | None = option(
        "a Ray cluster to join, such as auto; without --workers, there are as many as its GPUs hold", None
    )
    gpus_per_worker: float | None = option(
        "GPUs for each Ray worker, by default 1 if there are any; more spread the model over that many, and a "
        "fraction shares one",
        None,
        least=0,
    )
    cpus_per_worker: int | None = option(
        "cores for each Ray worker; by default an equal share of this machine, or 1 on a cluster", None, least=1
    )

    @property
    def enabled(self) -> bool:
        return bool(self.workers or self.ray_address)

    def check(self) -> None:
        if not self.enabled and (self.gpus_per_worker is not None or self.cpus_per_worker):
            raise ProbekitError("--gpus-per-worker and --cpus-per-worker need --workers or --ray-address.")
        if self.gpus_per_worker and self.gpus_per_worker > 1 and self.gpus_per_worker % 1:
            raise ProbekitError("--gpus-per-worker must be a whole number, or a fraction below 1.")


class ShardOptions(Options):
    shard: str | None = option(
        "do only share I/N of the problems, such as 0/8, as one job of an array whose jobs have the same --out; I "
        "runs from 0 to N-1, or from 1 to N",
        None,
    )

    def check(self) -> None:
        Shard.parse(self.shard)
