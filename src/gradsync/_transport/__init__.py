"""The world, the launchers that describe it, and the back ends of `torch.distributed`."""
