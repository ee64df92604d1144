"""`python -m benchmarks --sweep N`: cases drawn at random, to find where the CPU is slow."""
