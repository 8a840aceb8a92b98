"""Holds the code that runs only in a deployment, whatever its workload."""
