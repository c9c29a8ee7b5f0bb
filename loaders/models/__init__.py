"""What a file says about its model, worked out without torch."""
