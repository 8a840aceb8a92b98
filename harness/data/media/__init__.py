"""Preprocess each kind of sample. A deployment holds a copy of the module for its own kind.

Each module has `preprocessor`, `decode`, `from_request` and `as_request`. A sample is a tuple of
values, and a request holds it as JSON.
"""
