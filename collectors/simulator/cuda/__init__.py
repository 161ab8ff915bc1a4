"""A simulated GPU inside a program that runs on the CPU build of PyTorch."""
