"""The grid of models, methods and metrics, and the stores of its rows."""
