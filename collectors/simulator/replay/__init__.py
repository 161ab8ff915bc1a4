"""A recorded session as it would be on another device."""
