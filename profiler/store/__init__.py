"""The session directory: its manifest and Parquet files, and reading and writing them."""
