"""What one paper alone needs, in a folder for each. Nothing below this layer imports it."""
