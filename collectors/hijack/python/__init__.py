"""What any Python program gets, with or without a framework."""
