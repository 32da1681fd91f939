"""Preprocessing, networks, action heads and the policy file."""
