"""The command line. Its modules only parse arguments and print results."""
