"""`deep-ep-fast doctor`: tests the machines and every pair of ranks, and says what to fix."""
