"""A daemon's metrics, for Prometheus and OpenTelemetry."""
