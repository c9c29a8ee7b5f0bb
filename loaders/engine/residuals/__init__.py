"""The decoders whose layers do not simply add their results to one hidden state."""
