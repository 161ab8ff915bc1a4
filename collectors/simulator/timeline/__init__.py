"""When a recorded program's work would happen beside a simulated device."""
