import numpy as np
from hypothesis import strategies as st


@st.composite
def problems(draw, kinds=("binary", "unit", "signed")):
    """A small loss matrix with repeated and zero rows, and a distribution with some zeros."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    points, draws = draw(st.integers(1, 12)), draw(st.integers(1, 20))
    losses = {
        "binary": rng.random((points, draws)) < rng.random((points, 1)),
        "unit": rng.random((points, draws)) ** 3,
        "signed": rng.normal(size=(points, draws)),
    }[draw(st.sampled_from(kinds))].astype(float)
    losses = losses[rng.integers(points, size=points)] * (rng.random((points, 1)) < 0.85)
    p = rng.random(points) * (rng.random(points) < 0.8)
    p[rng.integers(points)] += 0.1
    return losses, p / p.sum()
