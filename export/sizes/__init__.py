"""The free sizes of a module's inputs, and the conditions under which its graph is right."""
