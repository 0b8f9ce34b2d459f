"""Values at and beyond the edge of every type that JSON has."""

INTEGERS = [-1, 0, 1, 2, 21, 129, 2**31, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 2**64, 10**400, -(10**400)]
FLOATS = [-0.0, 5e-324, 1e-39, 0.5, 2.0, -2.0, 1e39, 1.7e308, -1.7e308, *map(float, ("inf", "-inf", "nan"))]
TEXTS = ["", "a", "7", "\0", "\ud800", "🙂", "x" * 1025]
SCALARS = [None, True, False, *INTEGERS, *FLOATS, *TEXTS]
EXTREMES = [
    *SCALARS,
    [],
    {},
    [[]],
    [{}],
    [[1], "a"],
    [1, [1]],
    ["a"] * 1025,
    [3] * 1025,
    *([value] for value in (None, True, -1, 3, 10**400, 0.5, "", "a", "\ud800")),
    *({"3": value} for value in (None, "a", [], 10**400, 5e-324, 1.7e308, -1.7e308, float("nan"))),
    *({key: 1} for key in ("", "a", "-1", "1e1", "9" * 30, "9" * 5000, "\ud800")),
]
