"""The pool's files and their bytes: names, locks, mappings and copies. Nothing here knows the table."""
