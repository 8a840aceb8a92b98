"""Run inside a trial, with only the standard library, NumPy and one runtime, on Python 3.10+."""
