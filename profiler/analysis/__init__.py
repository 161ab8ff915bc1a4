"""Questions about a session, each a function from a Query to a frame."""
