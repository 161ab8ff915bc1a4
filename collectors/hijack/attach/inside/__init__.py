"""What runs in the program's own Python. It needs only the standard library of 3.9."""
