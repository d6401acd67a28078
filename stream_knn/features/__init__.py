"""The kinds of feature, their scales, and the distance that they define."""
