"""`optap attach`: gets into Python processes that were started without optap, and out again."""
