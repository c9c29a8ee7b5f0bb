"""Plan a load, move weights to a device, and multiply by them there."""
