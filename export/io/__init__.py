"""Writing an export to disk, whole or not at all."""
