"""What a person sees of a run: the terminal, videos and reports."""
