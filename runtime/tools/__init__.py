"""What the commands `bench`, `doctor`, `inspect`, `run` and `tune` are built on."""
