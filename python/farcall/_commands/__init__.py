"""The parts of the `farcall` command. Each has add_to(), which sets `run` in the arguments."""
