"""`python -m benchmarks`: `cm.matmul` beside its peers. docs/contributing.md says how it times."""
