"""Tables, advice and live views for a terminal."""
