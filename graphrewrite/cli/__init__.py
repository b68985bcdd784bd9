"""The command line: each module parses one command's flags, calls the library and prints."""
