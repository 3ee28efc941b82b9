"""`hornbeam eval`: how well the exact search and each beam width find the expected entries."""
