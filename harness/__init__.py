"""Which way of running my model should I deploy on this hardware?"""

__version__ = "0.1.0"
