"""What runs inside a trial: the standard library, NumPy and one runtime, on Python 3.10+."""
