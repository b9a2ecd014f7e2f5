"""Training on several processes: starting them, talking among them, and sharing the model out."""
