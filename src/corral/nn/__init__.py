"""Policies and their parts: preprocessing, encoders, MLPs, memory and action heads."""
