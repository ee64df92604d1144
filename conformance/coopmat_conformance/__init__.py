"""One suite for every device: `coopmat conform`, or `pytest --pyargs coopmat_conformance`."""

TIMEOUT = 120.0  # seconds after which a case has hung, unless the user says otherwise
