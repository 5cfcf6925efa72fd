"""The kernel benchmark: the head and its steps beside PyTorch and beside the floor."""
