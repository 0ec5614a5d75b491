"""The pure functions that run on the device, their state, and the list of programs."""
