"""Builders of the models that the tests compare with llama.cpp. `make models` runs them."""
