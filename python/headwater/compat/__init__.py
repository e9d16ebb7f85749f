"""Other libraries' function names and argument orders, on Headwater's kernels."""
