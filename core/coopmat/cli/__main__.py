"""`python -m coopmat.cli`, for where the script `coopmat` is not on the path."""

from coopmat.cli import main

main()
