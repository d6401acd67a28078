"""The adaptive estimator: it learns horizon, k, feature weights and calibration from the stream.

Begin with `parts.py`, which lists the parts of the model in the order in which they run.
"""
