"""Finding and reading the files of a checkpoint, whatever its family."""
