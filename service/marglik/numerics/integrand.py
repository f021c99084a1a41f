"""The calling convention between the quadrature rules and a compiled log density."""

from marglik.numerics.memory import Floats, Ints, Record, build_record_cast

# (context, query, nodes, stride, count, out). Coordinate query.coordinates[i] of node k is
# nodes[i * stride + k]. Both buffers are padded to a multiple of 8 lanes.
LOG_DENSITY = "void(i8, i8, CPointer(f8), i8, i8, CPointer(f8))"


class Query(Record):
    """Selects the rows of the log density, and the coordinates that vary between nodes."""

    start: int
    stop: int
    first_scored: int  # steps before this one update the states but add nothing to the log density
    has_changed: int  # set by the caller when a field changes, and cleared by the log density
    width: int  # the total number of coordinates
    point: Floats  # the values of the coordinates that do not vary
    coordinates: Ints  # the indices of the coordinates that vary
    dimension: int  # the length of `coordinates`
    is_evenly_spaced: int  # set while each 8 nodes are evenly spaced, with one step since the last change


as_query = build_record_cast(Query)
