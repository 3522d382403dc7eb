"""The backward passes of the scans."""
