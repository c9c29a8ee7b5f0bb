"""An artifact's manifest and container."""
