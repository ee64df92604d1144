import os

# These can hold NumPy to a slower kernel. OpenBLAS reads them as it loads, so they go first.
for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(name, None)

from benchmarks.command import main  # noqa: E402

main()
