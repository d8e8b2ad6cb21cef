"""What `/metrics` tells Prometheus."""

from collections import deque

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_RECENT = 1000
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("probekit_requests", "Requests; 499 is a disconnect", ["status"], registry=registry)
        self.responses = Counter("probekit_responses", "Responses, by how they ended", ["reason"], registry=registry)
        self.far = Counter("probekit_far_responses", "Responses far from the probe's training data", registry=registry)
        self.tokens = Counter("probekit_generated_tokens", "Tokens drawn", registry=registry)
        self.running = Gauge("probekit_running_responses", "Responses being sampled", registry=registry)
        self.waiting = Gauge("probekit_waiting_responses", "Responses waiting for a place", registry=registry)
        tenths = [tenth / 10 for tenth in range(1, 11)]
        self.scores = Histogram("probekit_score", "Scores of whole responses", buckets=tenths, registry=registry)
        self.first_token, self.duration = (
            Histogram(f"probekit_{name}_seconds", text, buckets=_SECONDS, registry=registry)
            for name, text in (
                ("first_token", "Until a response's first scored token"),
                ("request", "Until a reply ends"),
            )
        )
        self._share = Gauge("probekit_far_share", f"The far share of the last {_RECENT} responses", registry=registry)
        self._recent: deque[bool] = deque(maxlen=_RECENT)

    def count_response(self, reason: str, score: float | None, far: bool | None) -> None:
        """`far` is None if the probe did not read it."""
        self.responses.labels(reason).inc()
        if far is None:
            return
        self.far.inc(far)
        self._recent.append(far)
        self._share.set(sum(self._recent) / len(self._recent))
        if score is not None:
            self.scores.observe(score)
