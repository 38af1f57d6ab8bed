"""What `deep-ep-fast conformance` runs: a matrix of cells, each with generated cases."""
