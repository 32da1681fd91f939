"""What every layer shares: spaces as flat arrays, seeding, the core budget and errors."""
