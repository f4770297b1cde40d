"""Tables as arrays. Nothing here knows about models."""
