"""The papers in plain PyTorch. Nothing here imports ComfyUI or diffusers."""
