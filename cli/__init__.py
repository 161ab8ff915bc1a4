"""The optap command."""
