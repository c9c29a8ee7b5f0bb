"""The known-answer checks."""
