"""The long-video samplers: from node inputs to a job, and from a job to windows."""
