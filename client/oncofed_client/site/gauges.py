"""A site's Prometheus metrics, as a text file: it opens no port. None describes its patients."""

import time
from datetime import datetime
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, write_to_textfile

from oncofed_common.standing import AWAY_AFTER_SECONDS


class Gauges:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._registry = CollectorRegistry()

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"oncofed_site_{name}", meaning, registry=self._registry)

        self._heard_at = 0.0
        gauge("connected", "1 if the server has answered lately").set_function(
            lambda: time.time() - self._heard_at < AWAY_AFTER_SECONDS
        )
        gauge("last_contact_timestamp_seconds", "When it last did").set_function(
            lambda: self._heard_at
        )
        self._expiry = gauge("certificate_expiry_timestamp_seconds", "When it runs out")
        self.version = gauge("model_version", "Of the global model held here")
        self.epsilon = gauge("epsilon", "Spent in this study; infinite with privacy off")
        self.finished = gauge("finished", "1 once the site holds the final model")
        self.sent_bytes = Counter(
            "oncofed_site_sent_bytes", "In replies, by kind", ["kind"], registry=self._registry
        )

    def heard_from_server(self) -> None:
        self._heard_at = time.time()

    def write(self, certificate_expiry: datetime) -> None:
        self._expiry.set(certificate_expiry.timestamp())
        write_to_textfile(str(self._path), self._registry)
