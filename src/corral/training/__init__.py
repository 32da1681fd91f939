"""The `Trainer` and its loop, which put together everything below them."""
