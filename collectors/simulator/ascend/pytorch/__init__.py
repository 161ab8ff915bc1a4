"""--no-compute and --ranks for torch_npu. This runs inside the program."""
