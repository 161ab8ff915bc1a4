"""What waits for what in a step: the chain that sets its length, and its length if some of the work were faster."""
