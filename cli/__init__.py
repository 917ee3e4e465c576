"""The `temporal-id` command, which runs Wan through diffusers."""
