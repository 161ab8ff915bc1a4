"""Starts a program, and sends its records on while it runs."""

LAUNCHER_VARIABLE = "OPTAP_IGNORED_SIGNALS"  # from cli/launcher.c
