"""A second small Wan in a second world, to separate the method's effect from the demo model's."""
