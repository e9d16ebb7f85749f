"""Softmax attention's calls, the recipes for their inputs, and how their results are judged."""
