"""Library calls: ordinary kernels in our own language, and the checks around them."""
