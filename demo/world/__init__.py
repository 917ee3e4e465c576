"""A procedural world of cartoon characters, in which every frame has exact labels."""
