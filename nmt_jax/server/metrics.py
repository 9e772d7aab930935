"""What Prometheus is told."""

from typing import Any

import prometheus_client as prometheus


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        own: Any = {"namespace": "nmt_jax", "registry": registry}
        self.requests = prometheus.Counter(
            "requests",
            "Answered. The status 499 is for a client that left.",
            ["path", "status"],
            **own,
        )
        self.seconds = prometheus.Histogram("request_seconds", "To answer.", ["path"], **own)
        self.accepted = prometheus.Gauge("accepted_requests", "Not yet answered.", **own)
        self.batches = prometheus.Histogram(
            "batch_sentences", "Searched together.", buckets=[1 << n for n in range(10)], **own
        )

    def exposition(self) -> tuple[bytes, str]:
        """With its media type."""
        return prometheus.generate_latest(self._registry), prometheus.CONTENT_TYPE_LATEST
