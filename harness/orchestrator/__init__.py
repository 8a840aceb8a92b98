"""The orchestrator: probing, preparing, scheduling and processes. It imports no runtime."""
