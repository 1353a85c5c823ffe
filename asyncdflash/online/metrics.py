"""The proxy's Prometheus metrics. No label's value comes from a client."""

from prometheus_client import CollectorRegistry, Counter, Gauge

from asyncdflash.events import (
    Evaluated,
    Event,
    Exported,
    Pushed,
    Received,
    RolledBack,
    Stepped,
    TargetUpdated,
)


class Metrics:
    """One proxy's metrics, in a `registry` of their own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.requests = self._counter(
            "requests", "Requests, by route and status", "route", "status"
        )
        self.open_requests = self._gauge("open_requests", "Requests that are being forwarded")
        self.exchanges = self._counter(
            "exchanges", "Replies that were queued for training, or lost to it", "outcome"
        )
        self.upstream_up = self._gauge("upstream_up", "1 if the server passes its health check")
        self.training_up = self._gauge("training_up", "1 if the trainer runs and answers")
        self.training_failures = self._counter("training_failures", "Failures of the trainer")
        self.push_failures = self._counter("push_failures", "Pushes and rollbacks that failed")
        self.server_acceptance = self._gauge(
            "server_acceptance_length", "The server's acceptance length lately, with proxy.push"
        )
        self._pushes = self._counter("pushes", "Drafters that were swapped into the server")
        self._rollbacks = self._counter("rollbacks", "Pushed drafters that were taken back")
        self._exports = self._counter("exports", "Exported drafters", "improved")
        self._step = self._gauge("step", "The last training step")
        self._loss = self._gauge("loss", "The last step's loss")
        self._acceptance = self._gauge(
            "acceptance_length", "The last export's acceptance length on held-out prompts"
        )
        self._buffered = self._gauge("buffered_samples", "Samples in the replay buffer")
        self._skipped = self._gauge("skipped_samples", "Samples that this trainer could not use")
        self._target_version = self._gauge("target_version", "The number of the target's updates")

    def observe(self, event: Event) -> None:
        """Update the metrics that an event bears on."""
        match event:
            case Stepped():
                self._step.set(event.step)
                self._loss.set(event.loss)
            case Received():
                self._buffered.set(event.buffered)
                self._skipped.set(sum(event.skipped.values()))
            case Evaluated():
                self._acceptance.set(event.acceptance_length)
            case Exported():
                self._exports.labels(str(event.improved).lower()).inc()
            case Pushed():
                self._pushes.inc()
            case RolledBack():
                self._rollbacks.inc()
            case TargetUpdated():
                self._target_version.set(event.version)

    def exchange_count(self, outcome: str) -> int:
        count = self.registry.get_sample_value("asyncdflash_exchanges_total", {"outcome": outcome})
        return int(count or 0)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(name, text, labels, namespace="asyncdflash", registry=self.registry)

    def _gauge(self, name: str, text: str) -> Gauge:
        return Gauge(name, text, namespace="asyncdflash", registry=self.registry)
