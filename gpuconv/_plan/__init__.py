"""Which device and which configuration run a call, and how its arrays get there."""
