"""The time and memory that a run will take, worked out from the model's shapes before any weight is read."""
