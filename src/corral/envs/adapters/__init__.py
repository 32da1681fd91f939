"""Other env APIs and families of env names, each turned into a Gymnasium env. `contract` says how."""
