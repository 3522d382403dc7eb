"""Exporting encoders, classifiers and speech models, with what prepares their inputs."""
