"""Script functions beside torch.compile and torch eager."""
