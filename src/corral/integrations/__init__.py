"""Other people's tools, each in one place."""
