"""The optap command."""

LAUNCHER_VARIABLE = "OPTAP_IGNORED_SIGNALS"  # from launcher.c
