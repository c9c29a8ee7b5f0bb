"""Building, damaging and independently reading GGUFs and artifacts."""
