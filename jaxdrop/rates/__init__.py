"""Convergence rates: by eigenvalue, by simulation, and as published."""
