"""Window scheduling, shots, boundary and color correction, audio, and video input and output."""
