"""Arrays over draws and units that are computed a tile at a time."""
