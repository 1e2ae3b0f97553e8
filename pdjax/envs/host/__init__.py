"""Live Gymnasium environments: stepping them, and finding out what they keep or share."""
