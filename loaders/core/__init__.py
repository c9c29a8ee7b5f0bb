"""What the GPU and CPU backends share: the load plan, Backend, weights and the load report."""
