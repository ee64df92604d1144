"""The checking simulator: an engine for threads and memory, and an interpreter of IR on it."""
