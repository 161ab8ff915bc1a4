"""Reads the use of the GPUs and processes of a program, about once a second, from outside it."""
