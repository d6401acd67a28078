"""Backtests: a file replayed through the engine, scored beside baselines."""
