"""Convert a GGUF to an artifact (a .qpack file) and back; inspect, verify and compare them."""
