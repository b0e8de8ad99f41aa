"""Logistic models: their likelihood, its curvature, and Laplace steps."""
