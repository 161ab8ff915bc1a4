"""Runs a workload file on simulated devices."""
