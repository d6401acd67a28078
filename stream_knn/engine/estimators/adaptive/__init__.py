"""The adaptive estimator: it learns horizon, k, feature weights and calibration from the stream.

- `experts`: a vote for each horizon and k, and their mixes.
- `outliers`: keeps wild numbers out of the votes.
- `trend`: a small linear model, since neighbors cannot extrapolate.
- `blend`: weighs the votes and the trend into calibrated figures.
- `anchor`: pulls the blend toward plain nearest neighbors, where those do better.
- `reach`: keeps a number's value near its neighbors' labels.
- `strays`: falls back on the whole window for a query unlike the recent samples.
- `history`: the learned state as it was, so that a late label scores what was really said.
- `retraction`: takes back what a corrected label, or a forgotten number, taught.
- `metric`: the learned distance.
- `drift`: notices when the older samples stop helping.
- `step`: takes each probe through all of these, by way of `forecast` and `lessons`.
"""
