"""What an op or a kernel means: its role, its phase and its cost formula."""
