"""Values of every sort that a field may hold, good and bad."""

from hypothesis import strategies as st

VALUES = st.one_of(
    st.sampled_from(
        [None, "", "1.0", "NA", "inf", "true", "2024-01-31", "2024-01-31T01:00Z", b"1"]
    ),
    st.sampled_from([0, 1, 1.0, True, False, 1.7e9, 1.7e12, 10**40, {}, "[1, 2]", "\ud800"]),
    st.floats(),
    st.integers(),
    st.text(max_size=4),
    st.lists(st.none() | st.floats(), max_size=3),
)
