"""Takes packets or imported files, and commits them to a session."""
