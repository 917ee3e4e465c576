"""The ComfyUI backend: everything behind the nodes' schemas."""
