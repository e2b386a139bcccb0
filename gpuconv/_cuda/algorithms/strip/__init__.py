"""Small windows over one channel, in registers alone."""
