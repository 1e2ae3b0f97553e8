"""Reading and writing policies. Nothing here runs code from a file."""
