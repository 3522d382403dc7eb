"""Following tokens through the copies, flips and transposes that surround a scan."""
