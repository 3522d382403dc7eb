"""What the ops share: their declaration, the native library and the data layouts."""
