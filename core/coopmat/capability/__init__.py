"""What a target can do, as data."""

from coopmat.capability.mma import MmaSpec, Numerics, Scales
from coopmat.capability.schedule import AttentionProblem, MatmulProblem, Schedule
from coopmat.capability.target import Target

__all__ = [
    "AttentionProblem",
    "MatmulProblem",
    "MmaSpec",
    "Numerics",
    "Scales",
    "Schedule",
    "Target",
]
