"""What a device is: its identity, its nominal figures, and which of its engines runs an op."""
