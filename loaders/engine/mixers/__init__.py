"""The parts of layers in which tokens meet."""
