"""Writers of the layouts that other runtimes load."""
