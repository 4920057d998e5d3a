"""ID3 and C4.5: trees with a branch per category, grown with the kernels of `trees` and kept in its store."""
