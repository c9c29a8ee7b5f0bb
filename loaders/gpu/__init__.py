"""Everything that runs on a GPU, above one narrow interface to it."""
