"""Recorded servers with metrics, a real Prometheus, and the dashboard's queries."""
