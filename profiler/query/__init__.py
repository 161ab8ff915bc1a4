"""Reads the chosen rows of a session, in partitions of bounded size, and groups them."""
