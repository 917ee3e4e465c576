"""The backend for diffusers' Wan pipelines."""
