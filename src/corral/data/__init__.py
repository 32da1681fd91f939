"""What algorithms learn from: rollouts and the collectors that fill them, replay, and minibatches of both."""
