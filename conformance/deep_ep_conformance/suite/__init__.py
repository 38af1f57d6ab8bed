"""What `deep-ep-fast conformance` runs: a matrix of cells, with generated or written cases."""
