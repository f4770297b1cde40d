"""What a model is, and running it over tiles of draws and units."""
