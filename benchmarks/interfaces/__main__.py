"""python -m benchmarks.interfaces [ROWS...]"""

import sys

from benchmarks.harness import format_table
from benchmarks.interfaces.report import summarise_by_endpoint, summarise_by_interface
from benchmarks.interfaces.survey import SIZES

sizes = tuple(map(int, sys.argv[1:])) or SIZES
format_table(summarise_by_interface(sizes))
print(summarise_by_endpoint(sizes))
