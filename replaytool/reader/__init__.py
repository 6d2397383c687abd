"""The read path. It needs NumPy alone, and starts no thread or process."""
