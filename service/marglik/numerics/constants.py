"""Mathematical and floating-point constants that several kernels share."""

import math

EPSILON = 2.0**-52  # the spacing of doubles at 1
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
