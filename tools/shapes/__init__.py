"""GGUFs with the shapes and types of popular models, and random weights."""
