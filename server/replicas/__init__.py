"""Scale-out: copies of the app on Ray Serve, behind one front that keeps sequences in place."""
