"""Envs as pictures: videos, a live window, and play by keyboard."""
