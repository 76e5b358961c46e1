"""The Timer, Batches, `train` and its History, on NumPy alone. Start with `loop` in train.py."""
