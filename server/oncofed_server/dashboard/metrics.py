"""A study's status for Prometheus."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from oncofed_server.status import Status


def prometheus_text(status: Status) -> bytes:
    registry, sites = CollectorRegistry(), status.sites
    last = status.commits[-1] if status.commits else None
    auc = next((auc for auc in reversed(status.validations.values()) if auc), None)

    def single(name: str, meaning: str, value: float | None) -> None:
        if value is not None:
            Gauge(f"oncofed_{name}", meaning, registry=registry).set(value)

    def labelled(name: str, meaning: str, label: str, values: Mapping[str, float | None]) -> None:
        gauge = Gauge(f"oncofed_{name}", meaning, [label], registry=registry)
        for key, value in values.items():
            if value is not None:
                gauge.labels(key).set(value)

    single("server_up", "1 while the server runs", status.is_running)
    single("finished", "1 once the final model is written", status.outcome is not None)
    single("model_version", "The latest stored", len(status.commits))
    single("rounds_planned", "Versions to make", status.study.settings.rounds)
    single("threshold", "Sites that a round needs", status.study.threshold)
    single(
        "last_commit_timestamp_seconds", "Of that version", last.time.timestamp() if last else None
    )
    single("noised_validation_auc", "The latest estimable", auc.value if auc else None)
    labelled("phase_seconds", "In the latest round", "phase", last.seconds if last else {})
    for name, meaning, values in (
        ("connected", "1 if it can take part now", [s.is_connected for s in sites]),
        ("weight", "In the latest version", [s.weight for s in sites]),
        ("epsilon", "Spent in this study", [s.epsilon for s in sites]),
        ("uploaded_bytes", "Up to the latest version", [s.bytes_up for s in sites]),
        ("downloaded_bytes", "Up to the latest version", [s.bytes_down for s in sites]),
        (
            "certificate_expiry_timestamp_seconds",
            "When it runs out",
            [s.certificate_expiry.timestamp() if s.certificate_expiry else None for s in sites],
        ),
    ):
        by_site = {site.name: value for site, value in zip(sites, values, strict=True)}
        labelled(f"member_{name}", meaning, "site", by_site)
    return generate_latest(registry)
