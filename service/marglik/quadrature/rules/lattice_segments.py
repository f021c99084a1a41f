"""A sparse lattice is stored as segments of LANES consecutive nodes along its first axis, in a hash table.

A `grid` is an affine transform whose axes are single steps. A segment's key packs its signed index along each axis into
KEY_BITS // d bits. The table uses open addressing with linear probing, and holds each segment's position in `keys`
plus 1, or 0 in an empty slot.
"""

import math

from marglik.numerics.compiled import inline, routine
from marglik.numerics.lanes import LANES, Lanes, add_lane_indices, broadcast
from marglik.numerics.memory import Floats, Ints, allocate_on_stack
from marglik.quadrature.rules.affine_transforms import apply_inverse, get_centre

KEY_BITS = 60  # divisible by every dimension up to 6
# Fibonacci hashing (Knuth 1998, section 6.4): 2^64 over the golden ratio, without the top bit so as to fit an int64.
HASH_MULTIPLIER = 0x1E3779B97F4A7C15
_HASH_SHIFT = 36  # the product's high bits depend on all of the key's


@inline
def unpack_index(key: int, axis: int, bits: int) -> int:
    return (key >> axis * bits & (1 << bits) - 1) - (1 << bits - 1)


@inline
def compute_segment_nodes(grid: Floats, d: int, bits: int, key: int, c: int) -> Lanes:
    """Return coordinate c of a segment's nodes. The axes are upper triangular, so only coordinate 0 varies."""
    base = get_centre(grid, d)[c]
    for axis in range(max(c, 1), d):
        base += grid[c * d + axis] * unpack_index(key, axis, bits)
    return base + grid[0] * add_lane_indices(LANES * unpack_index(key, 0, bits) + 0.5) if c == 0 else broadcast(base)


@routine
def compute_segment_key(grid: Floats, d: int, point: Floats) -> int:
    """Return the key of the segment nearest to `point`, or -1 if its indices do not fit in a key."""
    indices, bits, key = allocate_on_stack(LANES), KEY_BITS // d, 0
    for c in range(d):
        indices[c] = point[c] - get_centre(grid, d)[c]
    apply_inverse(grid, d, indices)
    indices[0] = indices[0] / LANES - 0.5
    for axis in range(d):
        if not abs(indices[axis]) < (1 << bits - 1) - 2:
            return -1
        key += math.floor(indices[axis] + 0.5) + (1 << bits - 1) << axis * bits
    return key


@inline
def find_slot(key: int, table: Ints, mask: int, keys: Ints) -> int:
    """Return the slot that holds `key`, or the empty slot where it belongs. The table has mask + 1 slots."""
    slot = key * HASH_MULTIPLIER >> _HASH_SHIFT & mask
    while table[slot] and keys[table[slot] - 1] != key:
        slot = slot + 1 & mask
    return slot


@inline
def insert_segment(key: int, table: Ints, mask: int, keys: Ints, count: int) -> int:
    """Return the position of `key` in `keys`, appending it at `count` if it is new."""
    slot = find_slot(key, table, mask, keys)
    if not table[slot]:
        table[slot], keys[count] = count + 1, key
    return table[slot] - 1
