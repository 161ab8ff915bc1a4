"""Simulated devices for a real program that runs on the CPU."""
