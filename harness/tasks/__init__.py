"""What a model is for. Scoring runs these modules, and a deployment holds a copy of its own."""
