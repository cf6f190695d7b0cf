"""farcall beside torch RPC and the machine's floors, in one run. Start it with `./dev bench`."""
