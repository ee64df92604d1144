"""Runs the conformance suite in this process, so that all that a driver says can be seen.

    python conform.py SUBJECT [quick|full] [PATTERN]

SUBJECT is a device; a `wgsl*` target, to run in Dawn; or a `spirv*` one, for `spirv-val` to check
each module of. Only failures are printed before the last line, which has the counts.
"""

import collections
import json
import re
import subprocess
import sys

from dawn import Dawn

from coopmat_conformance.runner import Runner
from coopmat_wgsl_spirv.spirv import assembler


def validate_every_module():
    assemble = assembler.assemble

    def validated(source):
        binary = assemble(source)
        subprocess.run(
            ["spirv-val", "--target-env", "vulkan1.3", "-"], input=binary.code, check=True
        )
        return binary

    assembler.assemble = validated


def main(subject, level="quick", pattern=""):
    if subject.startswith("spirv"):
        validate_every_module()
        runner = Runner(None, subject)
    else:
        runner = Runner(Dawn(subject) if subject.startswith("wgsl") else subject, None)
    counts = collections.Counter()
    for name, case in runner.cases.items():
        if (case.quick or level == "full") and re.search(pattern, name):
            result = runner.run(name)
            counts[result.outcome] += 1
            if result.outcome == "failed":
                print(name, result.explanation(), flush=True)
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
