"""From the files that FARCALL_TRACE leaves to one timeline."""
