"""The one policy type and its parts."""
