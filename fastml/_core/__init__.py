"""The platform under every engine: compilation, memory views, vectors, threads, random numbers."""
