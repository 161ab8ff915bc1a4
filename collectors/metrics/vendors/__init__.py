"""A file for each vendor, named as in the `vendor` column of `devices`. Adding the file is all it takes.

It has `open_gpu(uuid)`, which returns a function that gives a `GpuReading`, or None on a machine with no driver.
It is imported once the program uses such a device, on a thread where it may block. Either function may raise.
"""
