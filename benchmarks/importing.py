"""What `import jaxq` adds to `import jax`."""

import statistics
import subprocess
import sys

from measure import against, print_table

SCRIPT = """
import time
start = time.perf_counter()
import jax
middle = time.perf_counter()
import jaxq
print(middle - start, time.perf_counter() - middle)
"""

if __name__ == "__main__":
    runs = [subprocess.check_output([sys.executable, "-c", SCRIPT]).split() for _ in range(9)]
    theirs, ours = (statistics.median(map(float, times)) for times in zip(*runs, strict=True))
    row = theirs, against(ours, at_most=0.3, unit="")
    print_table("Seconds to import", ("jax", "jaxq adds"), [row])
