"""What a function asks of the device, found without running it."""
