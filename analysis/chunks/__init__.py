"""Which stretches of a graph can run a chunk of rows at a time, and in which order."""
