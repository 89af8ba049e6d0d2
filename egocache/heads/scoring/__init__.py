"""Scoring a run: metrics, robustness and submissions."""
